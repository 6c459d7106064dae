// Linear layers, for one row or many, with the bias and the activation fused.
//
// A Multiplier knows one kind of weight: see multipliers.h.
#pragma once

#include <utility>

#include "functions.h"
#include "matrix.h"
#include "strips.h"
#include "team.h"

namespace polyrail {

// One worker's share of a product: it loads a block of rows, then takes strips of the weight.
template <class Multiplier>
class BlockProduct {
  using Layout = typename Multiplier::Layout;
  using Stored = typename Multiplier::Stored;

 public:
  BlockProduct(const Layout& layout, Activation activation, const Tuning& tuning, int64_t most_rows,
               Scratch& scratch)
      : layout_(layout),
        activation_(activation),
        tuning_(tuning),
        sums_(scratch.reserve<float>(most_rows * kStripColumns +
                                     Multiplier::memory_bytes(layout, most_rows) / 4)),
        multiplier_(layout, sums_ + most_rows * kStripColumns) {}

  // Does nothing if the block of that number is the one already loaded.
  template <class RowAt>
  void load_block(const Stored* packed, int64_t block, int64_t rows, RowAt row_at) {
    if (std::exchange(block_, block) == block) return;
    plan(rows);
    for_each_tile([&](int64_t, int64_t first_row, int64_t tile_rows) {
      multiplier_.load_tile(packed, first_row, tile_rows, row_at);
    });
  }

  // Fills one strip's columns of the block's outputs. `bias` may be null.
  template <class OutputAt>
  void multiply(const Stored* packed, const float* bias, int64_t strip, OutputAt output_at) {
    const int64_t all_steps = layout_.steps(), step_bytes = layout_.step_bytes();
    if (bias) fetch_bias(bias, strip);
    for (int64_t start = 0; start < all_steps; start += chunk_steps_) {
      int64_t steps = std::min(chunk_steps_, all_steps - start);
      for_each_tile([&](int64_t tile, int64_t row, int64_t tile_rows) {
        int64_t lead = tiles_ == 1 ? blocking_.lead : steps * (step_bytes + tile * pace_);
        int64_t finished_end = start + steps < all_steps ? row : row + tile_rows;
        for (int64_t i = row; i < finished_end; ++i) claim(strip, output_at(i));
        multiplier_.multiply(packed, {row, tile_rows, strip, start, steps, lead, pace_, blocking_,
                                      sums_ + row * kStripColumns, tiles_ == 1});
        for (int64_t i = row; i < finished_end; ++i)
          finish(sums_ + i * kStripColumns, bias, strip, output_at(i));
      });
    }
  }

 private:
  // This divides once for a block, since a division is slow beside a single row's strip.
  void plan(int64_t rows) {
    rows_ = rows;
    blocking_ = tuning_.blocking(rows);
    tiles_ = ceil_div(rows, std::min<int64_t>(blocking_.tile_rows, Multiplier::kMostRows));
    int64_t strip_bytes = layout_.steps() * layout_.step_bytes() * kStripPanels;
    int64_t chunks = ceil_div(strip_bytes, Multiplier::chunk_bytes(layout_, blocking_.chunk_bytes));
    chunk_steps_ = round_up(ceil_div(layout_.steps(), chunks), Multiplier::kJointSteps);
    // Each tile fetches its share of the next chunk, so memory and arithmetic overlap.
    pace_ = ceil_div(layout_.step_bytes(), tiles_);
  }

  template <class Run>
  void for_each_tile(Run run) const {
    for (int64_t tile = 0, row = 0, end; tile < tiles_; ++tile, row = end) {
      end = tile + 1 == tiles_ ? rows_ : rows_ * (tile + 1) / tiles_;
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
      if (layout_.gated && activation_ == Activation::kNone) {  // the caller will apply the gate
        store(out_row + column, biased(0), width - column);
        store(out_row + width + column, biased(1), width - column);
        continue;
      }
      Vec y = activate(activation_, biased(0));
      store(out_row + column, layout_.gated ? y * gated_value(activation_, biased(1)) : y,
            width - column);
    }
  }

  const Layout layout_;
  const Activation activation_;
  const Tuning& tuning_;
  float* const sums_;
  Multiplier multiplier_;
  Blocking blocking_;
  int64_t block_ = -1, rows_ = 0, tiles_ = 0, chunk_steps_ = 0, pace_ = 0;
};

template <class Multiplier>
struct Linear {
  Tuning tuning;
  typename Multiplier::Layout layout;
  Matrix<float> x;
  const typename Multiplier::Stored* packed;
  const float* bias;
  Activation activation;
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t strips = layout.strips(), rows = tuning.block_rows(x.rows);
    team.share(ceil_div(x.rows, rows) * strips, [&](Worker& worker) {
      BlockProduct<Multiplier> product(layout, activation, tuning, rows, worker.scratch);
      while (auto task = worker.next_task()) {
        int64_t block = *task / strips, first = block * rows;
        product.load_block(packed, block, std::min(rows, x.rows - first),
                           [&](int64_t row) { return x[first + row]; });
        product.multiply(packed, bias, *task % strips,
                         [&](int64_t row) { return out[first + row]; });
      }
    });
  }
};

}  // namespace polyrail
