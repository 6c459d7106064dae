// The one inner loop of all matrix products: linear layers and both halves of attention.
//
// The right operand is stored in panels. A panel is kLanes columns wide, and one step of it holds,
// for each column, the next kDepth values along the summed dimension.
//
// Each output has one accumulator, which takes its products in order. So an output does not depend
// on the tile's shape, on the rows beside it, or on the thread that computes it.
#pragma once

#include <type_traits>

#include "products.h"

namespace polyrail {

constexpr int kTileRows = 6;
constexpr int kStripPanels = 4;
constexpr int kStripColumns = kStripPanels * kLanes;

// A tile with few rows has spare registers, so it takes more panels to keep several independent
// sums in flight.
template <int Rows>
constexpr int kTilePanels = (Rows + 1) * kStripPanels < kRegisters ? kStripPanels : 2;

// Calls `run` with `count`, which is between 1 and Most, as a compile-time constant.
template <int Most, class Run>
[[gnu::always_inline]] inline void with_constant(int64_t count, const Run& run) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, run);
  run(std::integral_constant<int, Most>{});
}

template <class W, int Rows, int Panels>
struct Tile {
  using P = Product<W>;
  using Input = typename P::Input;

  Vec sums[Rows][Panels];

  template <class Run>
  [[gnu::always_inline]] void for_each_sum(Run run) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 8
      for (int panel = 0; panel < Panels; ++panel) run(sums[row][panel], row, panel);
  }

  [[gnu::always_inline]] void clear() {
    for_each_sum([](Vec& sum, int, int) { sum = Vec{}; });
  }

  [[gnu::always_inline]] void read(const float* source, int64_t stride) {
    for_each_sum(
        [&](Vec& sum, int row, int panel) { sum = load(source + row * stride + panel * kLanes); });
  }

  [[gnu::always_inline]] void write(float* target, int64_t stride) {
    for_each_sum(
        [&](Vec& sum, int row, int panel) { store(target + row * stride + panel * kLanes, sum); });
  }

  // Adds one step. `panel_at(p)` points at that step of panel p.
  template <class PanelAt>
  [[gnu::always_inline]] void step(const Input* inputs, int64_t stride, PanelAt panel_at) {
    Vec weights[Panels];
#pragma GCC unroll 8
    for (int panel = 0; panel < Panels; ++panel) weights[panel] = P::weights(panel_at(panel));
    for_each_sum([&](Vec& sum, int row, int panel) {
      sum = P::add(sum, P::input(inputs + row * stride), weights[panel]);
    });
  }
};

// Converts a row of activations to a product's input type, with zeros up to a whole vector.
template <class Input>
void convert_row(const float* source, int64_t width, Input* target) {
  for (int64_t i = 0; i < width; i += kLanes) store(target + i, load(source + i, width - i));
}

}  // namespace polyrail
