// How a tile multiplies by GGUF's blocks, MXFP4 and FP8, straight from their codes.
//
// Each output takes its steps' scaled totals in order, so it does not depend on the tile's shape,
// on the rows beside it, or on the thread.
#pragma once

#include <numeric>

#include "dense.h"
#include "encoded.h"
#include "quantized_product.h"

namespace polyrail {

// The exact sum of `code * input` over `Count` words, for codes of up to `Bits` bits.
template <int Bits, int Count>
[[gnu::always_inline]] inline Vec sum_of_products(const Words* codes, const int8_t* inputs) {
  using P = CodeProduct<4>;
  // 16 bits hold eight additions for 4-bit codes, and half as many for each further bit.
  constexpr int kAtOnce = kSumsIn32Bits ? Count : std::min(Count, 8 >> (Bits - 4));
  Vec total;
#pragma GCC unroll 4
  for (int first = 0; first < Count; first += kAtOnce) {
    Words sums = {};
#pragma GCC unroll 8
    for (int i = first; i < first + kAtOnce; ++i)
      sums = P::add(sums, Words{} + load_bits<uint32_t>(inputs + 4 * i), P::weights(codes[i]));
    total = first == 0 ? P::total(sums) : total + P::total(sums);
  }
  return total;
}

// It rounds its inputs as for 4-bit weights, since none of these codes has all 8 bits.
class IntegerMultiplier : public QuantizedMultiplier {
 public:
  using Layout = EncodedLayout;

  IntegerMultiplier(const Layout& layout, void* memory)
      : QuantizedMultiplier(layout, memory), encoded_(layout) {}

  // Q6_K also needs the sum of each step's first half. It takes the place of the unused start.
  template <class RowAt>
  void load_tile(const uint8_t* packed, int64_t first_row, int64_t rows, RowAt row_at) const {
    QuantizedMultiplier::load_tile(packed, first_row, rows, row_at);
    if (encoded_.encoding != Encoding::kQ6_K) return;
    for (RoundedStep *step = tile_inputs(first_row), *end = tile_inputs(first_row + rows);
         step < end; ++step) {
      float sum = std::accumulate(step->codes, step->codes + kStepInputs / 2, 0);
      step->starts[0] = std::bit_cast<uint32_t>(sum);
    }
  }

  void multiply(const uint8_t* packed, const Pass& pass) const {
    if (pass.first_step == 0) std::fill_n(pass.sums, pass.rows * kStripColumns, 0.f);
    for (int term = 0; term < layout_.input_terms; ++term)
      with_integer_encoding(encoded_.encoding, [&](auto encoding) {
        pass.rows == 1 ? add_steps<encoding(), true>(packed, pass, term)
                       : add_steps<encoding(), false>(packed, pass, term);
      });
  }

 private:
  // A step's unpacked codes fill half the registers of AVX2, so the running sums stay in memory.
  template <Encoding E, bool IsOneRow>
  [[gnu::noinline]] void add_steps(const uint8_t* packed, const Pass& pass, int term) const {
    using Step = IntegerStep<E>;
    constexpr int kCodeBits = E == Encoding::kMxfp4 ? 5 : Step::kBits;
    constexpr int kPartWords = kStepWords / Step::kParts;
    constexpr int64_t kGroupSteps = has_multipliers(E) ? 8 : 1;
    const int64_t rows = IsOneRow ? 1 : pass.rows, stream = layout_.stream_size();
    const int64_t pace = pass.pace, group_bytes = encoded_.group_bytes();
    const int64_t end = pass.first_step + pass.steps;
    const Prefetch hint = pass.blocking.prefetch;
    const RoundedStep* inputs =
        tile_inputs(pass.first_row) + (term * layout_.steps() + pass.first_step) * rows;
    const uint8_t *codes = codes_of(packed, pass, 0), *ahead = codes + pass.lead;
    const uint8_t* strip_floats = packed + encoded_.floats_offset(pass.strip, 0);
    const uint8_t* multipliers = packed + encoded_.multipliers_offset(pass.strip, pass.first_step);
    float* __restrict all_sums = pass.sums;

    for (int64_t at = pass.first_step; at < end; ++at) {
      const uint8_t* floats = strip_floats + at / kGroupSteps * group_bytes;
      for (int64_t line = 0; line < pace; line += kCacheLine)
        prefetch<kStripPanels>(hint, ahead + line, stream);
      prefetch<ceil_div(4 * kStripColumns, kCacheLine)>(hint, floats + kScalesLead, kCacheLine);
      if constexpr (has_multipliers(E))
        prefetch<ceil_div(2 * kStripColumns, kCacheLine)>(hint, multipliers + kScalesLead,
                                                          kCacheLine);
      for (int panel = 0; panel < kStripPanels; ++panel) {
        const Step step(codes + panel * stream, floats, multipliers, panel * kLanes);
        for (int64_t row = 0; row < rows; ++row) {
          const RoundedStep& input = inputs[row];
          Vec total = step.offsets[0] * input.sum;
          if constexpr (Step::kParts == 2) {
            float first_half = std::bit_cast<float>(input.starts[0]);
            total =
                fma(step.offsets[0], splat(first_half), step.offsets[1] * (input.sum - first_half));
          }
#pragma GCC unroll 2
          for (int part = 0; part < Step::kParts; ++part) {
            Vec products = sum_of_products<kCodeBits, kPartWords>(
                step.codes + part * kPartWords, input.codes + part * kPartWords * 4);
            total = fma(products, step.scales[part], total);
          }
          float* sums = all_sums + row * kStripColumns + panel * kLanes;
          store(sums, fma(total, splat(input.scale), load(sums)));
        }
      }
      codes += Step::kBits * sizeof(Words), multipliers += 2 * kStripColumns;
      inputs += rows, ahead += pace;
    }
  }

  const EncodedLayout encoded_;
};

// FP8's values are too far apart for integers, so it multiplies float32 inputs, unrounded.
class Fp8Multiplier : public FloatRows<float>, public VectorTiles {
 public:
  using Layout = Fp8Layout;
  using Stored = uint8_t;

  static int64_t chunk_bytes(const Layout&, int64_t wanted) { return wanted; }

  Fp8Multiplier(const Layout& layout, void* memory) : FloatRows(layout, memory), layout_(layout) {}

  void multiply(const uint8_t* packed, const Pass& pass) const {
    if (pass.first_step == 0) std::fill_n(pass.sums, pass.rows * kStripColumns, 0.f);
    with_constant<kTileRows>(pass.rows, [&](auto rows) { add_steps<rows>(packed, pass); });
  }

 private:
  template <int Rows>
  [[gnu::noinline]] void add_steps(const uint8_t* packed, const Pass& pass) const {
    constexpr int kPanels = kTilePanels<Rows>;
    const int64_t stride = this->stride(), stream = layout_.stream_size();
    const int64_t first_group = pass.first_step / layout_.group_steps;
    const uint8_t* first_scales = packed + layout_.floats_offset(pass.strip, first_group);
    for (int column = 0; column < kStripColumns; column += kPanels * kLanes) {
      const uint8_t* codes = packed + layout_.codes_offset({pass.strip, column}) +
                             pass.first_step * layout_.step_bytes();
      const uint8_t* ahead = codes + pass.lead;
      const float* scales = reinterpret_cast<const float*>(first_scales) + column;
      int64_t group_end = (first_group + 1) * layout_.group_steps;
      for (int64_t at = pass.first_step; at < pass.first_step + pass.steps; ++at) {
        if (at == group_end) scales += kStripColumns, group_end += layout_.group_steps;
        for (int64_t line = 0; line < pass.pace; line += kCacheLine)
          prefetch<kPanels>(pass.blocking.prefetch, ahead + line, stream);
        const float* inputs = row(pass.first_row) + at * kStepInputs;
        const int64_t count =
            std::min<int64_t>(kStepInputs, layout_.in_features - at * kStepInputs);
        Tile<Float8, Rows, kPanels> tile;
        tile.clear();
        for (int64_t k = 0; k < count; ++k)
          tile.step(inputs + k, stride, [&](int panel) {
            return reinterpret_cast<const Float8*>(codes + panel * stream) + k * kLanes;
          });
        tile.for_each_sum([&](Vec& total, int row, int panel) {
          float* sums = pass.sums + row * kStripColumns + column + panel * kLanes;
          store(sums, fma(total, load(scales + panel * kLanes) * kFloat8Factor, load(sums)));
        });
        codes += kStepInputs * kLanes, ahead += pass.pace;
      }
    }
  }

  const Layout layout_;
};

}  // namespace polyrail
