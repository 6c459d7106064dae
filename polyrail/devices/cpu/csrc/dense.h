// Weights that are floating-point numbers: their layout, and how a tile multiplies by them.
#pragma once

#include "matrix.h"
#include "strips.h"
#include "team.h"

namespace polyrail {

// A packed weight is [panel][strip][step][kLanes][kDepth].
template <class W>
struct DenseLayout : Strips {
  static constexpr int kDepth = Product<W>::kDepth;
  static constexpr int kStepSize = kLanes * kDepth;

  int64_t steps() const { return ceil_div(in_features, kDepth); }
  int64_t step_bytes() const { return kStepSize * sizeof(W); }
  int64_t stream_size() const { return strips() * steps() * kStepSize; }
  int64_t size() const { return kStripPanels * stream_size(); }

  // Where row `feature` of the unpacked weight starts; `depth_offset` leads on to its values.
  int64_t feature_offset(int64_t feature) const {
    auto [strip, column] = place_of(feature);
    return column / kLanes * stream_size() + strip * steps() * kStepSize + column % kLanes * kDepth;
  }
  static int64_t depth_offset(int64_t k) { return k / kDepth * kStepSize + k % kDepth; }
};

inline void transpose(Ints (&square)[kLanes]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
  for (int round = 1; round < kLanes; round *= 2) {
    Ints dealt[kLanes];
    for (int i = 0; i < kLanes / 2; ++i) {
      dealt[i] = alternate_lanes<0>(square[2 * i], square[2 * i + 1], kAll);
      dealt[kLanes / 2 + i] = alternate_lanes<1>(square[2 * i], square[2 * i + 1], kAll);
    }
    std::copy_n(dealt, kLanes, square);
  }
}

// Packs a panel by transposing square blocks: a vector loaded from each row becomes one lane of
// each step.
template <class W>
void lay_out_panel(Matrix<W> weight, Strips::Features rows, W* target) {
  constexpr int kDepth = DenseLayout<W>::kDepth, kStepSize = DenseLayout<W>::kStepSize;
  constexpr int kLaneValues = sizeof(int32_t) / sizeof(W), kSquare = kLanes * kLaneValues;
  for (int64_t k = 0; k < weight.columns; k += kSquare) {
    int64_t count = std::min<int64_t>(kSquare, weight.columns - k);
    Ints square[kLanes];
    for (int row = 0; row < kLanes; ++row) {
      bool present = row < rows.count;
      square[row] =
          present && count == kSquare ? load_bits<Ints>(weight[rows.first + row] + k) : Ints{};
      if (present && count < kSquare)
        std::memcpy(&square[row], weight[rows.first + row] + k, count * sizeof(W));
    }
    transpose(square);
    for (int step = 0; step < ceil_div(count, kDepth); ++step, target += kStepSize) {
      if constexpr (kLaneValues == kDepth) {
        std::memcpy(target, &square[step], sizeof(Ints));
      } else {
        auto halves = __builtin_convertvector(square[step / 2] >> step % 2 * 16, Halves);
        std::memcpy(target, &halves, sizeof halves);
      }
    }
  }
}

template <class W>
struct PackDense {
  DenseLayout<W> layout;
  Matrix<W> weight;
  W* packed;

  void operator()(Team& team) const {
    team.for_each(kStripPanels * layout.strips(), [&](int64_t task) {
      lay_out_panel(weight, layout.features_of(task % layout.strips(), task / layout.strips()),
                    packed + task * layout.steps() * layout.kStepSize);
    });
  }
};

template <class W>
void unpack_row(const DenseLayout<W>& layout, const W* packed, int64_t feature, float* target) {
  const W* source = packed + layout.feature_offset(feature);
  for (int64_t k = 0; k < layout.in_features; k += kLanes) {
    int64_t count = std::min<int64_t>(kLanes, layout.in_features - k);
    W values[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) values[i] = source[layout.depth_offset(k + i)];
    store(target + k, load(values), count);
  }
}

// Holds a block of rows, in the form that a product with weights of type W takes them.
template <class W>
class FloatRows {
 public:
  using Input = typename Product<W>::Input;

  static int64_t memory_bytes(const Strips& strips, int64_t rows) {
    return rows * FloatRows(strips, nullptr).stride() * sizeof(Input);
  }

  FloatRows(const Strips& strips, void* memory)
      : width_(strips.in_features), inputs_(static_cast<Input*>(memory)) {}

  template <class RowAt>
  void load_tile(const void*, int64_t first_row, int64_t rows, RowAt row_at) const {
    for (int64_t i = first_row; i < first_row + rows; ++i) convert_row(row_at(i), width_, row(i));
  }

 protected:
  // An odd number of cache lines, so that a tile's rows fall in different cache sets.
  int64_t stride() const {
    constexpr int64_t kLineValues = kCacheLine / sizeof(Input);
    return (ceil_div(width_, kLineValues) | 1) * kLineValues;
  }
  Input* row(int64_t i) const { return inputs_ + i * stride(); }

 private:
  const int64_t width_;
  Input* const inputs_;
};

template <class W>
class DenseMultiplier : public FloatRows<W>, public VectorTiles {
  using Input = typename Product<W>::Input;

 public:
  using Layout = DenseLayout<W>;
  using Stored = W;

  static int64_t chunk_bytes(const Layout&, int64_t wanted) { return wanted; }

  DenseMultiplier(const Layout& layout, void* memory)
      : FloatRows<W>(layout, memory), layout_(layout) {}

  void multiply(const W* packed, const Pass& pass) const {
    with_constant<kTileRows>(pass.rows, [&](auto rows) { add_steps<rows>(packed, pass); });
  }

 private:
  template <int Rows>
  [[gnu::noinline]] void add_steps(const W* packed, const Pass& pass) const {
    constexpr int kPanels = kTilePanels<Rows>;
    // A compute-bound tile prefetches once for each cache line. A memory-bound tile is faster if it
    // prefetches at every step.
    constexpr int kLineSteps = Rows > 2 ? ceil_div(kCacheLine, Layout::kStepSize * sizeof(W)) : 1;
    const int64_t stride = this->stride(), stream = layout_.stream_size();
    const int64_t steps = pass.steps, pace = pass.pace;
    const Prefetch hint = pass.blocking.prefetch;
    const Input* inputs = this->row(pass.first_row) + pass.first_step * Layout::kDepth;
    const W* chunk = packed + (pass.strip * layout_.steps() + pass.first_step) * Layout::kStepSize;
    for (int first = 0; first < kStripPanels; first += kPanels) {
      Tile<W, Rows, kPanels> tile;
      pass.first_step > 0 ? tile.read(pass.sums + first * kLanes, kStripColumns) : tile.clear();
      const W* weights = chunk + first * stream;
      const char* ahead = reinterpret_cast<const char*>(weights) + pass.lead;
      const Input* input = inputs;
      auto take_step = [&]() __attribute__((always_inline)) {
        tile.step(input, stride, [&](int panel) { return weights + panel * stream; });
        input += Layout::kDepth, weights += Layout::kStepSize;
      };
      for (int64_t line = 0; line < steps / kLineSteps; ++line, ahead += kLineSteps * pace) {
        prefetch<kPanels>(hint, ahead, stream * sizeof(W));
#pragma GCC unroll 8
        for (int step = 0; step < kLineSteps; ++step) take_step();
      }
      for (int64_t step = 0; step < steps % kLineSteps; ++step) take_step();
      tile.write(pass.sums + first * kLanes, kStripColumns);
    }
  }

  const Layout layout_;
};

}  // namespace polyrail
