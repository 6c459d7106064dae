// How a tile multiplies by compact weights.
//
// A block's first tile expands a chunk of weights as it goes, and the later tiles reuse the
// expanded chunk. A block's only tile keeps just the current step. The products and their order are
// the same as with dense weights, so the results are identical.
#pragma once

#include "compact.h"

namespace polyrail {

class CompactMultiplier : public FloatRows<BFloat16>, public VectorTiles {
 public:
  using Layout = CompactLayout;
  using Stored = uint8_t;

  static int64_t chunk_bytes(const Layout&, int64_t wanted) {
    return std::min(wanted, kMostChunkBytes);
  }
  static int64_t memory_bytes(const Layout& layout, int64_t rows) {
    return kExpandedBytes + FloatRows::memory_bytes(layout, rows);
  }

  CompactMultiplier(const Layout& layout, void* memory)
      : FloatRows(layout, static_cast<uint8_t*>(memory) + kExpandedBytes),
        layout_(layout),
        expanded_(static_cast<ExpandedStep*>(memory)) {}

  void multiply(const uint8_t* packed, const Pass& pass) {
    with_constant<kTileRows>(pass.rows, [&](auto rows) { multiply_rows<rows>(packed, pass); });
  }

 private:
  static constexpr int64_t kMostChunkBytes = 96 << 10, kExpandedBytes = kMostChunkBytes / 3 * 4;

  enum class Role { kOnly, kFirst, kLater };  // among the block's tiles

  template <int Rows>
  void multiply_rows(const uint8_t* packed, const Pass& pass) {
    if (pass.first_row > 0) return add_steps<Rows, Role::kLater>(packed, pass);
    if (pass.first_step == 0) {
      reader_ = {layout_, packed, pass.strip};
      for (int64_t line = 0; line <= Layout::kFloorsBytes; line += kCacheLine)
        __builtin_prefetch(packed + layout_.notes_offset(pass.strip + 1) + line);
    }
    pass.alone ? add_steps<Rows, Role::kOnly>(packed, pass)
               : add_steps<Rows, Role::kFirst>(packed, pass);
  }

  template <int Rows, Role As>
  [[gnu::noinline]] void add_steps(const uint8_t* packed, const Pass& pass) {
    const int64_t stream = stream_, stride = this->stride();
    const int64_t pace = As == Role::kOnly ? sizeof(CompactStep) : pass.pace;
    const Prefetch hint = pass.blocking.prefetch;
    const uint8_t* ahead = packed + layout_.step_offset(pass.strip, pass.first_step) + pass.lead;
    const Input* input = row(pass.first_row) + pass.first_step * CompactStep::kInputs;
    CompactReader reader = reader_;  // a copy can stay in registers
    ExpandedStep* weights = expanded_;
    Tile<BFloat16, Rows, kStripPanels> tile;
    pass.first_step > 0 ? tile.read(pass.sums, kStripColumns) : tile.clear();
    for (int64_t left = pass.steps; left > 0; --left, ahead += pace) {
      auto fetch = [&](int line) __attribute__((always_inline)) {
        prefetch<kStripPanels>(hint, ahead + line * kCacheLine, stream);
      };
      // A step spans three cache lines, and the block's tiles divide the prefetching of them.
      fetch(0);
      if (pace > kCacheLine) fetch(1);
      if (As == Role::kOnly) fetch(2);
      if constexpr (As != Role::kLater) reader.read(*weights);
#pragma GCC unroll 4
      for (int pair = 0; pair < CompactStep::kInputs / 2; ++pair, input += 2)
        tile.step(input, stride, [&](int panel) {
          return reinterpret_cast<const BFloat16*>(&(*weights)[pair][panel]);
        });
      if constexpr (As != Role::kOnly) ++weights;
    }
    tile.write(pass.sums, kStripColumns);
    if constexpr (As != Role::kLater) reader_ = reader;
  }

  const Layout layout_;
  const int64_t stream_ = layout_.stream_size();
  ExpandedStep* const expanded_;
  CompactReader reader_;
};

}  // namespace polyrail
