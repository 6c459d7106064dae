// The instructions with which each kind of weight is multiplied.
#pragma once

#include "simd.h"

namespace polyrail {

// How weights of type W are multiplied by activations. A lane sums `kDepth` consecutive products at
// a time.
template <class W>
struct Product {
  using Input = float;
  static constexpr int kDepth = 1;
  static Vec weights(const W* source) { return load(source); }
  static Vec input(const Input* source) { return splat(*source); }
  static Vec add(Vec sums, Vec input, Vec weights) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // A tile uses all 16 registers, and the compiler spills if it chooses the form of the FMA
    // itself.
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(input), "x"(weights));
    return sums;
#else
    return fma(input, weights, sums);
#endif
  }
};

#if defined(__AVX512BF16__)
template <>
struct Product<BFloat16> {
  using Input = BFloat16;
  static constexpr int kDepth = 2;
  static Vec weights(const BFloat16* source) { return load_bits<Vec>(source); }
  static Vec input(const Input* source) { return _mm512_set1_ps(load_bits<float>(source)); }
  static Vec add(Vec sums, Vec input, Vec weights) {
    return _mm512_dpbf16_ps(sums, __m512bh(input), __m512bh(weights));
  }
};

template <>
struct Product<Int8<BFloat16>> : Product<BFloat16> {
  static Vec weights(const Int8<BFloat16>* source) {
    return Vec(_mm512_cvtne2ps_pbh(load(source + kLanes), load(source)));
  }
};
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define POLYRAIL_VNNI
#endif

// Without VNNI, x86 adds byte products in 16 bits, and widening them costs a multiplication. With
// 8-bit weights, two limits on the inputs let those 16 bits take four products:
//  - The sum of a pair of neighbours lies between -128 and 128, or their products would saturate.
//  - The magnitudes of a pair, and of the pair four inputs on, add up to at most 255.
// That costs a little precision. Moving signs between the operands instead would take a third more
// instructions, and widening every pair a third more multiplications.
#if (defined(__AVX2__) || defined(__AVX512F__)) && !defined(POLYRAIL_VNNI)
constexpr bool kBoundsInputs = true;
#else
constexpr bool kBoundsInputs = false;
#endif

// Whether the sums of 4-bit codes have 32 bits, and not two halves of 16.
#if defined(POLYRAIL_VNNI) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kSumsIn32Bits = true;
#else
constexpr bool kSumsIn32Bits = false;
#endif

// How unsigned weight codes of `Bits` bits are multiplied by inputs from -127 to 127. Each is one
// byte, and a lane sums four products at a time. For 32 inputs, begin with `start` of their sum and
// call `add` eight times. `total` is then exactly the sum of `(code - middle code) * input`.
template <int Bits>
struct CodeProduct {
#if defined(POLYRAIL_VNNI)
  static Words start(Ints input_sum) { return Words(-input_sum) << (Bits - 1); }
  static Words weights(Words codes) { return codes; }
  static Words add(Words sums, Words inputs, Words weights) {
#if defined(__AVX512F__)
    return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#else
    return Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
#endif
  }
  static Vec total(Words sums) { return to_floats(Ints(sums)); }
#elif defined(__AVX2__) || defined(__AVX512F__)
  // 16 bits hold all of a step's products of 4-bit codes. 8-bit codes take `add_two` instead.
  static Words start(Ints input_sum) { return Words(-8 * input_sum) & 0xffff; }
  static Words weights(Words codes) { return codes; }
  static Words add(Words sums, Words inputs, Words weights) {
    return pinned(add_pairs(sums, multiply_pairs(inputs, weights)));
  }
  // Adds two vectors' products. Their 16-bit sums may wrap around, but `start` subtracts the middle
  // code before they are widened, and what is left fits.
  static Words add_two(Words sums, Words start, const Words (&inputs)[2],
                       const Words (&weights)[2]) {
    return pinned(sums + add_halves(add(add(start, inputs[0], weights[0]), inputs[1], weights[1])));
  }
  static Vec total(Words sums) { return to_floats(Ints(Bits == 4 ? add_halves(sums) : sums)); }

  static Words add_pairs(Words a, Words b) {
    using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
    return Words(Pairs(a) + Pairs(b));
  }
  // Keeps the compiler from reordering the additions, which makes it spill.
  static Words pinned(Words sums) {
#if defined(__AVX512BW__) || !defined(__AVX512F__)  // an emulated vector fits no register
    asm volatile("" : "+v"(sums));
#endif
    return sums;
  }
#if defined(__AVX512F__)
  static Words multiply_pairs(Words inputs, Words weights) {
    return Words(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
  }
  static Words add_halves(Words x) {
    return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
  }
#else
  static Words multiply_pairs(Words inputs, Words weights) {
    return Words(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
  }
  static Words add_halves(Words x) {
    return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
  }
#endif
#else
  // The same sums of pairs, from 16-bit multiplications.
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  static Words start(Ints input_sum) {
    return Bits == 4 ? Words(-8 * input_sum) & 0xffff : Words{};
  }
  static Words weights(Words codes) { return Bits == 8 ? codes ^ 0x80808080 : codes; }
  static Words add(Words sums, Words inputs, Words weights) {
    auto high = [](auto bytes) { return Pairs(Signed(bytes) >> 8); };
    auto low = [&](auto bytes) { return high(Pairs(bytes) << 8); };
    Pairs pairs = low(inputs) * low(weights) + high(inputs) * high(weights);
    return Bits == 4 ? Words(Pairs(sums) + pairs) : sums + add_halves(Words(pairs));
  }
  static Vec total(Words sums) { return to_floats(Ints(Bits == 4 ? add_halves(sums) : sums)); }
  static Words add_halves(Words x) { return Words((Ints(x) >> 16) + (Ints(x << 16) >> 16)); }
#endif
};

}  // namespace polyrail

#if defined(__aarch64__)
#include "products_arm.h"
#endif
