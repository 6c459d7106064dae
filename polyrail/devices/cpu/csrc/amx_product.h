// How Intel's matrix unit, AMX, multiplies by bfloat16 weights, dense or compact.
//
// One instruction multiplies up to 16 rows by a "square" of weights, which is 32 inputs of one
// panel. AMX rounds differently from the vector instructions, so it is used for every product, even
// of a single row. Squares start at multiples of 32, so an output still does not depend on the
// other rows of the batch.
#pragma once

#include "amx_tiles.h"
#include "compact.h"

namespace polyrail {

// Copies a strip's dense steps in order, through the same interface as CompactReader.
class DenseReader {
 public:
  using Layout = DenseLayout<BFloat16>;
  using Stored = BFloat16;
  using Step = StripPair;

  DenseReader() = default;
  DenseReader(const Layout& layout, const BFloat16* packed, int64_t strip)
      : steps_(packed + strip * layout.steps() * Layout::kStepSize),
        stream_(layout.stream_size()) {}

  [[gnu::always_inline]] void read(Step& weights) {
    for (int panel = 0; panel < kStripPanels; ++panel)
      weights[panel] = load_bits<Shorts>(steps_ + panel * stream_);
    steps_ += Layout::kStepSize;
  }

 private:
  const BFloat16* steps_;
  int64_t stream_;
};

// Tile registers 0 to 3 hold the panels' sums, 4 holds the inputs, and 5 to 7 hold the weights in
// rotation.
class AmxTile {
 public:
  static constexpr int kPairs = 16, kInputs = 2 * kPairs;
  using Squares = StripPair[kPairs];  // one for each panel

  static_assert(kStripPanels == 4 && sizeof(Shorts) == 64);

  // The sums start at zero.
  explicit AmxTile(int rows) {
    shape_tiles({{rows}, {rows}, {rows}, {rows}, {rows}, {kPairs}, {kPairs}, {kPairs}});
  }

  void read(const float* sums) {
    publish(sums);
    _tile_loadd(0, sums, kSumsStride);
    _tile_loadd(1, sums + kLanes, kSumsStride);
    _tile_loadd(2, sums + 2 * kLanes, kSumsStride);
    _tile_loadd(3, sums + 3 * kLanes, kSumsStride);
  }

  void write(float* sums) {
    _tile_stored(0, sums, kSumsStride);
    _tile_stored(1, sums + kLanes, kSumsStride);
    _tile_stored(2, sums + 2 * kLanes, kSumsStride);
    _tile_stored(3, sums + 3 * kLanes, kSumsStride);
    publish(sums);
  }

  void add(const BFloat16* inputs, int64_t stride, const Squares& weights) {
    publish(weights);
    _tile_loadd(4, inputs, stride * sizeof(BFloat16));
    _tile_loadd(5, &weights[0][0], sizeof(StripPair));
    _tile_dpbf16ps(0, 4, 5);
    _tile_loadd(6, &weights[0][1], sizeof(StripPair));
    _tile_dpbf16ps(1, 4, 6);
    _tile_loadd(7, &weights[0][2], sizeof(StripPair));
    _tile_dpbf16ps(2, 4, 7);
    _tile_loadd(5, &weights[0][3], sizeof(StripPair));
    _tile_dpbf16ps(3, 4, 5);
  }

 private:
  static constexpr int64_t kSumsStride = kStripColumns * sizeof(float);
};

// A block's first tile rearranges a chunk of weights into squares, which its later tiles reuse.
template <class Reader>
class AmxMultiplier : public FloatRows<BFloat16> {
  using Step = typename Reader::Step;
  using Squares = AmxTile::Squares;

 public:
  using Layout = typename Reader::Layout;
  using Stored = typename Reader::Stored;

  static constexpr int kMostRows = kAmxRows;
  static constexpr int kJointSteps = sizeof(Squares) / sizeof(Step);

  static int64_t chunk_bytes(const Layout&, int64_t wanted) {
    return std::min(wanted, kMostChunkBytes);
  }
  static int64_t memory_bytes(const Layout& layout, int64_t rows) {
    return kSquaresBytes + FloatRows::memory_bytes(layout, rows);
  }

  AmxMultiplier(const Layout& layout, void* memory)
      : FloatRows(layout, static_cast<uint8_t*>(memory) + kSquaresBytes),
        layout_(layout),
        squares_(static_cast<Squares*>(memory)) {}

  template <class RowAt>
  void load_tile(const void* packed, int64_t first_row, int64_t rows, RowAt row_at) const {
    FloatRows::load_tile(packed, first_row, rows, row_at);
    int64_t width = layout_.in_features;
    for (int64_t i = first_row; i < first_row + rows; ++i)
      std::fill(row(i) + width, row(i) + round_up(width, AmxTile::kInputs), BFloat16{});
  }

  [[gnu::noinline]] void multiply(const Stored* packed, const Pass& pass) {
    const bool first = pass.first_row == 0;
    const int64_t count = ceil_div(pass.steps, kJointSteps), stride = this->stride();
    const Input* inputs = row(pass.first_row) + pass.first_step / kJointSteps * AmxTile::kInputs;
    // A block's only tile keeps just the last four sets of squares, so that they stay in L1.
    auto squares = [&](int64_t i) -> Squares& { return squares_[pass.alone ? i % 4 : i]; };
    auto lay_out_squares = [&](int64_t i) { lay_out(squares(i), pass.steps - i * kJointSteps); };

    if (first && pass.first_step == 0) reader_ = {layout_, packed, pass.strip};
    if (first) lay_out_squares(0);
    AmxTile tile(pass.rows);
    if (pass.first_step > 0) tile.read(pass.sums);
    for (int64_t i = 0; i < count; ++i) {
      fetch(packed, pass, i * kJointSteps);
      // Prepare the next squares early, because AMX cannot read a store until it has finished.
      if (first && i + 1 < count) lay_out_squares(i + 1);
      tile.add(inputs + i * AmxTile::kInputs, stride, squares(i));
    }
    tile.write(pass.sums);
  }

 private:
  static constexpr int64_t kMostChunkBytes = 128 << 10;
  static constexpr int64_t kSquaresBytes = 2 * kMostChunkBytes;  // a compact chunk grows by a third

  [[gnu::always_inline]] void fetch(const Stored* packed, const Pass& pass, int64_t step) const {
    const int64_t stream = layout_.stream_size() * sizeof(Stored);
    const int64_t start = (pass.strip * layout_.steps() + pass.first_step) * layout_.step_bytes();
    const char* ahead = reinterpret_cast<const char*>(packed) + start + pass.lead +
                        (kJointSteps + step) * pass.pace;
    for (int64_t line = 0; line < kJointSteps * pass.pace; line += kCacheLine)
      prefetch<kStripPanels>(pass.blocking.prefetch, ahead + line, stream);
  }

  // Fills the next squares, with zeros after the strip's last step.
  [[gnu::always_inline]] void lay_out(Squares& squares, int64_t steps_left) {
    Reader reader = reader_;  // a copy can stay in registers
    auto* steps = reinterpret_cast<Step*>(squares);
    const int64_t count = std::min<int64_t>(steps_left, kJointSteps);
    for (int64_t step = 0; step < count; ++step) reader.read(steps[step]);
    if (count < kJointSteps) std::memset(steps + count, 0, (kJointSteps - count) * sizeof(Step));
    reader_ = reader;
  }

  const Layout layout_;
  Squares* const squares_;
  Reader reader_;
  TileLease lease_;
};

}  // namespace polyrail
