// How AMX multiplies by quantised weights.
//
// One instruction gives a step's integer sums for up to 16 rows and one panel. They are exact, and
// are then scaled just as `CodeTile` scales them. So AMX gives the bits of the vector instructions,
// which keep the tiles of few rows.
#pragma once

#include "amx_tiles.h"
#include "quantized_product.h"

namespace polyrail {

class AmxQuantizedMultiplier : public QuantizedMultiplier {
 public:
  static constexpr int kMostRows = kAmxRows;

  using QuantizedMultiplier::QuantizedMultiplier;

  void multiply(const uint8_t* packed, const Pass& pass) {
    if (pass.rows <= kTileRows) return QuantizedMultiplier::multiply(packed, pass);
    if (pass.first_row == 0) is_unpacked_ = false;
    if (layout_.bits == 4) unpack(packed, pass);
    publish(unpacked_);
    // Registers 0 to 2 hold the sums, inputs and weights of even steps, and 3 to 5 of odd ones.
    TileShape sums{pass.rows}, inputs{pass.rows, kStepInputs}, weights{kStepVectors};
    shape_tiles({sums, inputs, weights, sums, inputs, weights});
    for (int term = 0; term < layout_.input_terms; ++term)
      for (int panel = 0; panel < kStripPanels; ++panel) add_panel(packed, pass, term, panel);
  }

 private:
  using Dots = Words[kAmxRows];

  static void multiply_step(int64_t step, const RoundedStep* inputs, const StepCodes& codes,
                            Dots& dots) {
    if (step % 2 == 0) {
      _tile_zero(0);
      _tile_loadd(1, inputs->codes, sizeof(RoundedStep));
      _tile_loadd(2, codes, sizeof(Words));
      _tile_dpbsud(0, 1, 2);
      _tile_stored(0, dots, sizeof(Words));
    } else {
      _tile_zero(3);
      _tile_loadd(4, inputs->codes, sizeof(RoundedStep));
      _tile_loadd(5, codes, sizeof(Words));
      _tile_dpbsud(3, 4, 5);
      _tile_stored(3, dots, sizeof(Words));
    }
  }

  [[gnu::noinline]] void add_panel(const uint8_t* packed, const Pass& pass, int term,
                                   int panel) const {
    const Layout& layout = layout_;
    const int64_t rows = pass.rows, column = panel * kLanes;
    const uint8_t* stored = codes_of(packed, pass, panel);
    const StepCodes* codes = layout.bits == 4 ? unpacked_ + panel * pass.steps
                                              : reinterpret_cast<const StepCodes*>(stored);
    const RoundedStep* inputs =
        tile_inputs(pass.first_row) + (term * layout.steps() + pass.first_step) * rows;
    // The loop is unrolled so that the sums stay in registers.
    auto for_each_row = [&](auto run) __attribute__((always_inline)) {
#pragma GCC unroll 16
      for (int row = 0; row < kAmxRows; ++row)
        if (row < rows) run(row);
    };

    Vec sums[kAmxRows] = {};
    if (pass.first_step > 0 || term > 0)
      for_each_row([&](int row) { sums[row] = load(pass.sums + row * kStripColumns + column); });
    Dots dots[2];
    publish(inputs);
    multiply_step(0, inputs, codes[0], dots[0]);
    GroupCursor group(layout, packed, {pass.strip, column}, pass.first_step);
    for (int64_t step = 0; step < pass.steps; ++step, inputs += rows, group.next_step()) {
      for (int64_t line = 0; line < pass.pace; line += kCacheLine)
        prefetch<1>(pass.blocking.prefetch, stored + pass.lead + step * pass.pace + line, 0);
      // AMX works one step ahead, while the vector units scale this one.
      publish(dots);
      if (int64_t next = step + 1; next < pass.steps)
        multiply_step(next, inputs + rows, codes[next], dots[next % 2]);
      Vec scale[1], shift = {};
      layout.load_scales(group.scales, scale);
      if (!layout.symmetric) shift = float(1 << (layout.bits - 1)) - load(group.zeros);
      for_each_row([&](int row) {
        Vec total = to_floats(Ints(dots[step % 2][row] + inputs[row].starts[0]));
        if (!layout.symmetric) total = fma(shift, splat(inputs[row].sum), total);
        sums[row] = fma(total, scale[0] * inputs[row].scale, sums[row]);
      });
    }
    for_each_row([&](int row) { store(pass.sums + row * kStripColumns + column, sums[row]); });
  }

  TileLease lease_;
};

}  // namespace polyrail
