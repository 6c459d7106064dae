// The vector type that every kernel is written over.
// Only this file and the products name an instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace polyrail {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8 : uint8_t {};  // E4M3, without NaN

// An integer from -127 to 127, which enters a product as a W. Every W holds it exactly.
template <class W>
struct Int8 {
  int8_t code;
};

template <class T>
constexpr bool kIsInt8 = false;
template <class W>
constexpr bool kIsInt8<Int8<W>> = true;

constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

inline Vec splat(float x) { return x - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
inline Vec abs(Vec x) { return Vec(Ints(x) & 0x7fffffff); }

inline Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The build turns off implicit FMA contraction, so that an expression rounds the same way wherever
// it is inlined. Kernels call this instead.
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// One bit for each lane that is NaN or greater than `bar`.
inline uint32_t lanes_above(Vec x, float bar) {
#if defined(__AVX512F__)
  return _mm512_cmpnle_ps_mask(x, splat(bar));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(~(x <= bar)));
#elif defined(__aarch64__)
  return vaddvq_u32(Words(~(x <= bar)) & Words{1, 2, 4, 8});
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= !(x[lane] <= bar) << lane;
  return bits;
#endif
}

template <class Combine>
float reduce(Vec x, Combine combine) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) x[lane] = combine(x[lane], x[lane + half]);
  return x[0];
}
inline float sum_of(Vec x) {
  return reduce(x, [](float a, float b) { return a + b; });
}
inline float max_of(Vec x) {
  return reduce(x, [](float a, float b) { return a > b ? a : b; });
}

// Every other lane of `a` and then of `b`, starting with lane `First`.
template <int First, int... Lane>
Ints alternate_lanes(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * Lane + First)...});
#endif
}

// Lane `i` of the result combines all lanes of `vector_at(i)`.
template <int First = 0, int Count = kLanes, class VectorAt, class Combine>
[[gnu::always_inline]] inline Ints reduce_each(VectorAt vector_at, Combine combine) {
  if constexpr (Count == 1) {
    return vector_at(First);
  } else {
    constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
    Ints a = reduce_each<First, Count / 2>(vector_at, combine);
    Ints b = reduce_each<First + Count / 2, Count / 2>(vector_at, combine);
    return combine(alternate_lanes<0>(a, b, kAll), alternate_lanes<1>(a, b, kAll));
  }
}

template <class V>
V load_bits(const void* source) {
  V bits;
  std::memcpy(&bits, source, sizeof bits);
  return bits;
}

inline Words widen(Halves x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

inline Vec load(const float* source) { return load_bits<Vec>(source); }

inline Vec load(const BFloat16* source) {
#if defined(__aarch64__)
  return Vec(vshll_n_u16(load_bits<Halves>(source), 16));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  // The load itself fills both halves, so one shuffle does the widening and the shift.
  auto places = __m256i(lane_numbers() * 0x02020000 + 0x01008080);
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits<__m128i>(source)), places));
#else
  return Vec(widen(load_bits<Halves>(source)) << 16);
#endif
}

inline Vec load(const Float16* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_bits<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_bits<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_bits<float16x4_t>(source));
#else
  Words bits = widen(load_bits<Halves>(source));
  Vec size = Vec((bits & 0x7fff) << 13) * 0x1p112f;  // the product moves the exponent's bias
  Words special = Words(size >= 65536.f) & 0x7f800000;
  return Vec(Words(size) | special | (bits & 0x8000) << 16);
#endif
}

// Moves the bits into a float16, whose exponent has a larger bias. The result is therefore too
// small by kFloat8Factor, which the caller folds into a scale.
constexpr float kFloat8Factor = 256;
inline Vec load(const Float8* source) {
#if defined(__AVX512BW__)
  auto wide = Halves(_mm256_cvtepi8_epi16(load_bits<__m128i>(source)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  auto wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_bits<int64_t>(source))));
#else
  using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
  auto wide = __builtin_convertvector(load_bits<SignedBytes>(source), Halves);
#endif
  Halves bits = wide << 7 & 0xbfff;
  return load(reinterpret_cast<const Float16*>(&bits));
}

inline Vec load(const uint8_t* source) {
#if defined(__AVX512F__)
  return to_floats(Ints(_mm512_cvtepu8_epi32(load_bits<__m128i>(source))));
#elif defined(__AVX2__)
  return to_floats(Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(source)))));
#elif defined(__aarch64__)
  auto bytes = vcreate_u8(load_bits<uint32_t>(source));
  return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  return __builtin_convertvector(load_bits<Bytes>(source), Vec);
#endif
}

template <class W>
Vec load(const Int8<W>* source) {
#if defined(__AVX512F__)
  return to_floats(Ints(_mm512_cvtepi8_epi32(load_bits<__m128i>(source))));
#elif defined(__AVX2__)
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(source)))));
#elif defined(__aarch64__)
  auto bytes = vcreate_s8(load_bits<uint32_t>(source));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
#else
  uint32_t bits = load_bits<uint32_t>(source);
  return to_floats(Ints(Words{bits << 24, bits << 16, bits << 8, bits}) >> 24);
#endif
}

// Replaces each byte, which is below 16, with that entry of the table.
inline Words look_up_bytes(const uint8_t (&table)[16], Words x) {
#if defined(__AVX512BW__)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_bits<__m128i>(table)), __m512i(x)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  auto entries = _mm256_broadcastsi128_si256(load_bits<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(x)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(x)));
#else
  uint8_t bytes[sizeof x];
  std::memcpy(bytes, &x, sizeof x);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_bits<Words>(bytes);
#endif
}

inline void store_low_bytes(int8_t* target, Words x) {
#if defined(__AVX512F__)
  auto narrow = _mm512_cvtepi32_epi8(__m512i(x));
#elif defined(__AVX2__)
  __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  auto narrow = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(4ll << 32));
#elif defined(__aarch64__)
  auto narrow = vqtbl1_u8(uint8x16_t(x), vcreate_u8(0x0c080400));
#else
  auto narrow = __builtin_convertvector(x, Bytes);
#endif
  std::memcpy(target, &narrow, kLanes);
}

// Narrowing stores round to the nearest even value.
inline void store(float* target, Vec x) { std::memcpy(target, &x, sizeof x); }

inline void store(BFloat16* target, Vec x) {
#if defined(__AVX512BF16__)
  auto narrow = _mm512_cvtneps_pbh(x);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  auto narrow = vcvt_bf16_f32(x);
#else
  Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  auto narrow = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Halves);
#endif
  std::memcpy(target, &narrow, sizeof narrow);
}

inline void store(Float16* target, Vec x) {
#if defined(__AVX512F__)
  auto narrow = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  auto narrow = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  auto narrow = vcvt_f16_f32(x);
#else
  Vec size = min(abs(x), splat(65536.f));
  Words normal = (Words(size) - (112 << 23) + 0xfff + (Words(size) >> 13 & 1)) >> 13;
  Words subnormal = Words(size + 0.5f) & 0x7ff;  // floats near 0.5 are 2^-24 apart
  Words bits = (size < 0x1p-14f ? subnormal : normal) | (Words(x) >> 16 & 0x8000);
  auto narrow = __builtin_convertvector(x == x ? bits : Words{} + 0x7e00, Halves);
#endif
  std::memcpy(target, &narrow, sizeof narrow);
}

template <class W>
void store(Int8<W>* target, Vec x) {
  // The sum's last bits are the nearest integer.
  store_low_bytes(reinterpret_cast<int8_t*>(target), Words(x + 0x1.8p23f));
}

// Loads and stores at the end of a row, where only `left` values remain.
template <class T>
Vec load(const T* source, int64_t left, float padding = 0) {
  if (left >= kLanes) [[likely]]
    return load(source);
  T values[kLanes] = {};
  std::copy_n(source, left, values);
  return lane_numbers() < int32_t(left) ? load(values) : splat(padding);
}

template <class T>
void store(T* target, Vec x, int64_t left) {
  if (left >= kLanes) [[likely]]
    return store(target, x);
  T values[kLanes];
  store(values, x);
  std::copy_n(values, left, target);
}

// Tells the core that this thread is only waiting.
inline void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // most cores take `yield` for a no-op
#endif
}

}  // namespace polyrail
