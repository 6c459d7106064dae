// Linear layers, for one row or many, with the bias and the activation fused.
//
// A Multiplier knows one kind of weight: see multipliers.h and quantized_product.h.
#pragma once

#include <utility>

#include "functions.h"
#include "matrix.h"
#include "strips.h"
#include "team.h"

namespace polyrail {

// Returns the block size that divides `rows` into the fewest blocks, of nearly equal size.
inline int64_t block_rows(int64_t rows) {
  constexpr int64_t kMost = 44 * kTileRows;
  return round_up(ceil_div(rows, ceil_div(rows, kMost)), kTileRows);
}

// One worker's share of a product: it loads a block of rows, then takes strips of the weight.
template <class Multiplier>
class BlockProduct {
  using Layout = typename Multiplier::Layout;
  using Stored = typename Multiplier::Stored;

 public:
  BlockProduct(const Layout& layout, Activation activation, int64_t most_rows, Scratch& scratch)
      : layout_(layout),
        activation_(activation),
        sums_(scratch.reserve<float>(most_rows * kStripColumns +
                                     Multiplier::memory_bytes(layout, most_rows) / 4)),
        multiplier_(layout, sums_ + most_rows * kStripColumns) {}

  // Does nothing if the block of that number is the one already loaded.
  template <class RowAt>
  void load_block(const Stored* packed, int64_t block, int64_t rows, RowAt row_at) {
    if (std::exchange(block_, block) == block) return;
    rows_ = rows;
    for_each_tile([&](int64_t, int64_t first_row, int64_t tile_rows) {
      multiplier_.load_tile(packed, first_row, tile_rows, row_at);
    });
  }

  // Fills one strip's columns of the block's outputs. `bias` may be null.
  template <class OutputAt>
  void multiply(const Stored* packed, const float* bias, int64_t strip, OutputAt output_at) {
    int64_t all_steps = layout_.steps(), step_bytes = layout_.step_bytes();
    int64_t chunks =
        ceil_div(all_steps * step_bytes * kStripPanels, Multiplier::chunk_bytes(tiles()));
    int64_t chunk_steps = round_up(ceil_div(all_steps, chunks), Multiplier::kJointSteps);
    // Each tile fetches its share of the next chunk, so memory and arithmetic overlap.
    int64_t pace = ceil_div(step_bytes, tiles());
    if (bias) fetch_bias(bias, strip);
    for (int64_t start = 0; start < all_steps; start += chunk_steps) {
      int64_t steps = std::min(chunk_steps, all_steps - start);
      for_each_tile([&](int64_t tile, int64_t row, int64_t tile_rows) {
        int64_t lead = tiles() == 1 ? lone_tile_lead() : steps * (step_bytes + tile * pace);
        int64_t finished_end = start + steps < all_steps ? row : row + tile_rows;
        for (int64_t i = row; i < finished_end; ++i) claim(strip, output_at(i));
        Pass pass{row, strip, start, steps, lead, pace, sums_ + row * kStripColumns, tiles() == 1};
        with_constant<Multiplier::kMostRows>(
            tile_rows, [&](auto rows) { multiplier_.template multiply<rows>(packed, pass); });
        for (int64_t i = row; i < finished_end; ++i)
          finish(sums_ + i * kStripColumns, bias, strip, output_at(i));
      });
    }
  }

 private:
  int64_t tiles() const { return ceil_div(rows_, Multiplier::kMostRows); }

  template <class Run>
  void for_each_tile(Run run) const {
    for (int64_t tile = 0, row = 0, end; tile < tiles(); ++tile, row = end) {
      end = rows_ * (tile + 1) / tiles();
      run(tile, row, end - row);
    }
  }

  // Prefetches the outputs for writing. Another core may hold their cache lines, and this overlaps
  // the transfer with the arithmetic.
  [[gnu::always_inline]] void claim(int64_t strip, float* out_row) const {
    int64_t outputs = layout_.strip_outputs();
    for (int64_t column = 0; column < outputs; column += kCacheLine / sizeof(float))
      __builtin_prefetch(out_row + strip * outputs + column, 1);
  }

  // Prefetches the bias, which the streamed weights have evicted from the caches since its last
  // use.
  [[gnu::always_inline]] void fetch_bias(const float* bias, int64_t strip) const {
    for (int panel = 0; panel < kStripPanels; ++panel)
      __builtin_prefetch(bias + layout_.features_of(strip, panel).first);
  }

  void finish(const float* sums, const float* bias, int64_t strip, float* out_row) const {
    int64_t width = layout_.output_width(), outputs = layout_.strip_outputs();
    int64_t first = strip * outputs;
    for (int64_t column = first; column < std::min(width, first + outputs); column += kLanes) {
      auto biased = [&](int half) {
        Vec sum = load(sums + half * outputs + column - first);
        return bias ? sum + load(bias + half * width + column, width - column) : sum;
      };
      Vec y = activate(activation_, biased(0));
      store(out_row + column, layout_.gated ? y * biased(1) : y, width - column);
    }
  }

  const Layout layout_;
  const Activation activation_;
  float* const sums_;
  Multiplier multiplier_;
  int64_t block_ = -1, rows_ = 0;
};

template <class Multiplier>
struct Linear {
  typename Multiplier::Layout layout;
  Matrix<float> x;
  const typename Multiplier::Stored* packed;
  const float* bias;
  Activation activation;
  Matrix<float> out;

  void operator()(Worker& worker) const {
    int64_t strips = layout.strips(), rows = block_rows(x.rows);
    BlockProduct<Multiplier> product(layout, activation, rows, worker.scratch);
    worker.for_each(ceil_div(x.rows, rows) * strips, [&](int64_t task) {
      int64_t block = task / strips, first = block * rows;
      product.load_block(packed, block, std::min(rows, x.rows - first),
                         [&](int64_t row) { return x[first + row]; });
      product.multiply(packed, bias, task % strips, [&](int64_t row) { return out[first + row]; });
    });
  }
};

}  // namespace polyrail
