// The products of products.h, in Arm's instructions. Only that file includes this one.
//
// All lanes of an input vector are equal, so the dot products index its first lane, which saves a
// broadcast.
#pragma once

#include "simd.h"

namespace polyrail {

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
// BFDOT rounds to odd and flushes subnormals. It does so lane by lane, whatever the tile's shape.
template <>
struct Product<BFloat16> {
  using Input = BFloat16;
  static constexpr int kDepth = 2;
  static Vec weights(const BFloat16* source) { return load_bits<Vec>(source); }
  static Vec input(const Input* source) { return Vec(Words{} + load_bits<uint32_t>(source)); }
  static Vec add(Vec sums, Vec input, Vec weights) {
    return vbfdotq_lane_f32(sums, vreinterpretq_bf16_f32(weights), vcreate_bf16(Words(input)[0]),
                            0);
  }
};

template <>
struct Product<Int8<BFloat16>> : Product<BFloat16> {
  // An int8 code converted to float has zeros in its low 16 bits, so the high 16 bits are its exact
  // bfloat16.
  static Vec weights(const Int8<BFloat16>* source) {
    int16x8_t codes = vmovl_s8(load_bits<int8x8_t>(source));
    Vec low = to_floats(vmovl_s16(vget_low_s16(codes))), high = to_floats(vmovl_high_s16(codes));
    return Vec(vuzp2q_u16(uint16x8_t(low), uint16x8_t(high)));
  }
};
#endif

// Arm multiplies signed bytes. 4-bit codes already fit in one, and 8-bit codes do once the middle
// code is subtracted.
#if defined(__ARM_FEATURE_DOTPROD)
template <int Bits>
  requires(Bits == 4 || Bits == 8)
struct CodeProduct<Bits> {
  static Words start(Ints input_sum) { return Bits == 4 ? Words(-8 * input_sum) : Words{}; }
  static Words weights(Words codes) { return Bits == 8 ? codes ^ 0x80808080 : codes; }
  static Words add(Words sums, Words inputs, Words weights) {
    return Words(vdotq_lane_s32(Ints(sums), int8x16_t(weights), vcreate_s8(inputs[0]), 0));
  }
  static Vec total(Words sums) { return to_floats(Ints(sums)); }
};
#else
// Widening multiplications take half a vector each, so a lane's first two bytes move to the low
// half and its last two to the high one. 16 bits hold 16 products of 4-bit codes, or two of 8-bit.
template <int Bits>
  requires(Bits == 4 || Bits == 8)
struct CodeProduct<Bits> {
  static Words start(Ints input_sum) {
    return Bits == 4 ? Words(-8 * input_sum) & 0xffff : Words{};
  }
  static Words weights(Words codes) {
    return Words(halved(Bits == 8 ? codes ^ 0x80808080 : codes));
  }
  static Words add(Words sums, Words inputs, Words weights) {
    int8x16_t x = halved(inputs), w = int8x16_t(weights);
    int8x8_t low_x = vget_low_s8(x), low_w = vget_low_s8(w);
    if (Bits == 4) return Words(vmlal_high_s8(vmlal_s8(int16x8_t(sums), low_w, low_x), w, x));
    return Words(vpadalq_s16(Ints(sums), vmlal_high_s8(vmull_s8(low_w, low_x), w, x)));
  }
  static Vec total(Words sums) {
    return to_floats(Bits == 4 ? Ints(vpaddlq_s16(int16x8_t(sums))) : Ints(sums));
  }
  static int8x16_t halved(Words bytes) {
    constexpr uint8x16_t kOrder = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vqtbl1q_s8(int8x16_t(bytes), kOrder);
  }
};
#endif

}  // namespace polyrail
