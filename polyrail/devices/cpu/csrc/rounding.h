// Rounds activations to 8 bits for the integer products. Every step of a row has its own scale.
#pragma once

#include "quantized.h"

namespace polyrail {

// One row's inputs for one step: each is `codes[k] * scale`.
struct RoundedStep {
  int8_t codes[kStepInputs];  // never -128
  float scale;                // NaN if an input is not finite
  float sum;                  // the sum of the codes
  // The accumulator's initial value, which subtracts the middle code from every weight. Bounded
  // inputs have one for each eight.
  uint32_t starts[kBoundsInputs ? kStepInputs / 8 : 1];
};

// Rounds kLanes steps at a time, so that their scales and sums are worked out side by side.
class Rounder {
  static constexpr int kLead = 1024;            // inputs
  static constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer

 public:
  // Rounds `steps` whole steps of `row`, and writes them to `target`, `stride` entries apart.
  static void round(int bits, const float* row, int64_t steps, RoundedStep* target,
                    int64_t stride) {
    for (int64_t first = 0; first < steps; first += kLanes)
      round_some(bits, row + first * kStepInputs, std::min<int64_t>(kLanes, steps - first),
                 target + first * stride, stride);
  }

  // Subtracts the rounded values from `row`, which leaves the rounding error there.
  static void subtract(float* row, int64_t steps, const RoundedStep* rounded, int64_t stride) {
    for (int64_t step = 0; step < steps; ++step, row += kStepInputs, rounded += stride)
      for (int k = 0; k < kStepInputs; ++k) row[k] -= rounded->codes[k] * rounded->scale;
  }

 private:
  // Four roundings can add 2 to a sum of magnitudes, which must not pass 255.
  static constexpr float kMostOfFour = 253;

  template <int Distance>
  static Vec plus_partner(Vec x) {
    Vec partners;
    for (int lane = 0; lane < kLanes; ++lane) partners[lane] = x[(lane ^ Distance) % kLanes];
    return x + partners;
  }

  // Each half of a start is -128 times the sum of the four codes that the same half multiplies.
  static void set_bounded_starts(RoundedStep& step) {
    using Pairs = int16_t __attribute__((vector_size(kStepInputs)));
    using Wrapping = uint16_t __attribute__((vector_size(kStepInputs)));
    using Eights = uint64_t __attribute__((vector_size(kStepInputs)));
    using Starts = uint32_t __attribute__((vector_size(kStepInputs / 2)));
    Wrapping codes;
    std::memcpy(&codes, step.codes, sizeof codes);
    Wrapping pairs = Wrapping((Pairs(codes << 8) >> 8) + (Pairs(codes) >> 8));
    Wrapping fours = pairs + Wrapping(Eights(pairs) >> 32);
    Starts starts = __builtin_convertvector(Eights(-(fours << 7)), Starts);
    std::memcpy(step.starts, &starts, sizeof step.starts);
  }

  [[gnu::flatten]] static void round_some(int bits, const float* row, int steps,
                                          RoundedStep* target, int64_t stride) {
    const bool is_bounded = kBoundsInputs && bits == 8;
    auto larger = [](Ints a, Ints b) { return a > b ? a : b; };  // as bits, NaN is the largest
    auto sizes_of = [&](int step) {
      Ints sizes = {};
      for (int k = 0; step < steps && k < kStepInputs; k += kLanes) {
        Vec inputs = load(row + step * kStepInputs + k);
        sizes = larger(sizes, Ints(abs(inputs)));
        if (!is_bounded) continue;
        Vec fours = plus_partner<4>(plus_partner<1>(abs(inputs) * (127 / kMostOfFour)));
        sizes = larger(sizes, larger(Ints(abs(plus_partner<1>(inputs))), Ints(fours)));
      }
      return sizes;
    };
    Vec largest = Vec(reduce_each(sizes_of, larger));
    Vec scales = largest / 127.f + (largest - largest);
    Vec inverses = largest > 0x1p-120f ? 127.f / largest : Vec{};

    auto round_step = [&](int step) {
      Ints sums = {};
      for (int k = 0; step < steps && k < kStepInputs; k += kLanes) {
        const float* inputs = row + step * kStepInputs + k;
        __builtin_prefetch(inputs + kLead);
        Words codes = Words(fma(load(inputs), splat(inverses[step]), splat(kRounder)));
        store_low_bytes(target[step * stride].codes + k, codes);
        sums += Ints(codes << 24) >> 24;
      }
      return sums;
    };
    Ints totals = reduce_each(round_step, [](Ints a, Ints b) { return a + b; });
    Words starts = bits == 4 ? CodeProduct<4>::start(totals) : CodeProduct<8>::start(totals);
    for (int step = 0; step < steps; ++step) {
      target[step * stride].scale = scales[step];
      target[step * stride].sum = totals[step];
      target[step * stride].starts[0] = starts[step];
      if (is_bounded) set_bounded_starts(target[step * stride]);
    }
  }
};

}  // namespace polyrail
