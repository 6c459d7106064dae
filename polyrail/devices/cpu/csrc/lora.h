// Adds the low-rank updates of several LoRA adapters to the output of a linear layer.
//
// A row's sums have the same order in a tile of any height, so its bits do not depend on the batch.
#pragma once

#include <numeric>
#include <vector>

#include "matrix.h"
#include "team.h"
#include "tile.h"

namespace polyrail {

template <class W>
struct SegmentedLora {
  static constexpr int kRows = 3, kVectors = 4;  // a tile's sums fill most of 16 registers

  Matrix<float> y, x;
  const int32_t* slots;
  Matrix<int32_t> table;  // for each slot: an offset and a rank for each projection
  const W* weights;
  int64_t num_weights, max_rank;
  std::vector<int64_t> splits;
  Matrix<float> out;

  void operator()(Team& team) const {
    // Sorting brings an adapter's rows together, so that they share one pass over its weights.
    int32_t* order = team.scratch.reserve<int32_t>(2 * x.rows + 1);
    std::iota(order, order + x.rows, 0);
    std::sort(order, order + x.rows, [&](int32_t a, int32_t b) {
      return std::pair(slots[a], a) < std::pair(slots[b], b);
    });
    int32_t* tile_starts = order + x.rows;
    int64_t tiles = 0, parts = splits.size();
    for (int64_t i = 0; i < x.rows; ++i)
      if (i == 0 || slots[order[i]] != slots[order[i - 1]] || i - tile_starts[tiles - 1] == kRows)
        tile_starts[tiles++] = i;
    tile_starts[tiles] = x.rows;

    team.share(tiles * parts, [&](Worker& worker) {
      float* low_rank = worker.scratch.reserve<float>(kRows * max_rank);
      while (auto task = worker.next_task()) {
        int64_t tile = *task / parts, first = tile_starts[tile];
        with_constant<kRows>(tile_starts[tile + 1] - first, [&](auto rows) {
          update<rows>(team, order + first, *task % parts, low_rank);
        });
      }
    });
  }

 private:
  template <int Rows>
  void update(Team& team, const int32_t* rows, int64_t part, float* low_rank) const {
    const int64_t slot = slots[rows[0]], width = splits[part];
    int64_t offset = 0, rank = 0;
    if (slot >= 0 && team.in_range(slot, table.rows, "a slot is outside the table"))
      offset = table[slot][2 * part], rank = table[slot][2 * part + 1];
    int64_t last_offset = num_weights - rank * (x.columns + width);
    if (!team.in_range(rank, max_rank + 1, "a rank is too large") ||
        !team.in_range(offset, last_offset + 1, "an adapter is outside the weights"))
      return;

    const int64_t start = std::accumulate(splits.begin(), splits.begin() + part, int64_t{0});
    if (rank == 0) {
      for (int i = 0; i < Rows; ++i) std::copy_n(y[rows[i]] + start, width, out[rows[i]] + start);
      return;
    }
    const W *a = weights + offset, *b = a + rank * x.columns;
    int64_t r = 0, column = 0;
    for (; r + kVectors <= rank; r += kVectors) shrink<Rows, kVectors>(rows, a, r, low_rank);
    for (; r < rank; ++r) shrink<Rows, 1>(rows, a, r, low_rank);
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes)
      expand<Rows, kVectors>(rows, b + column, rank, width, low_rank, start + column, kLanes);
    for (; column < width; column += kLanes)
      expand<Rows, 1>(rows, b + column, rank, width, low_rank, start + column, width - column);
  }

  // Multiplies the inputs by `Ranks` rows of A, from the row `first` on.
  template <int Rows, int Ranks>
  void shrink(const int32_t* rows, const W* a, int64_t first, float* low_rank) const {
    const int64_t inputs = x.columns;
    Vec sums[Rows][Ranks] = {};
    auto step = [&](int64_t k, int64_t left) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int r = 0; r < Ranks; ++r) {
        const W* source = a + (first + r) * inputs + k;
        __builtin_prefetch(source + Ranks * inputs);
        Vec factors = load(source, left);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i)
          sums[i][r] = fma(load(x[rows[i]] + k, left), factors, sums[i][r]);
      }
    };
    int64_t k = 0;
    for (; k + kLanes <= inputs; k += kLanes) step(k, kLanes);
    if (k < inputs) step(k, inputs - k);
    for (int i = 0; i < Rows; ++i)
      for (int r = 0; r < Ranks; ++r) low_rank[i * max_rank + first + r] = sum_of(sums[i][r]);
  }

  // Fills `Vectors` vectors of the outputs from `column` on, each of which has `left` real values.
  template <int Rows, int Vectors>
  [[gnu::always_inline]] void expand(const int32_t* rows, const W* b, int64_t rank, int64_t width,
                                     const float* low_rank, int64_t column, int64_t left) const {
    Vec sums[Rows][Vectors] = {};
    for (int64_t r = 0; r < rank; ++r, b += width) {
      __builtin_prefetch(b + 4 * Vectors * kLanes);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Vec factors = load(b + v * kLanes, left);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i)
          sums[i][v] = fma(splat(low_rank[i * max_rank + r]), factors, sums[i][v]);
      }
    }
    for (int i = 0; i < Rows; ++i)
      for (int v = 0; v < Vectors; ++v) {
        int64_t at = column + v * kLanes;
        store(out[rows[i]] + at, load(y[rows[i]] + at, left) + sums[i][v], left);
      }
  }
};

}  // namespace polyrail
