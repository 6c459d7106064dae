// The AVX-512 and AMX intrinsics that the kernels use, lane by lane, for hosts that have only AVX2.
// It exercises the 16-lane tiles and the paired bfloat16 layouts, not the instructions themselves.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __AVX512F__ 1

using __m512 = float __attribute__((vector_size(64)));
using __m512i = uint32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m128i = uint8_t __attribute__((vector_size(16)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

template <class Vector, class Lane>
Vector lanes(Lane lane) {
  Vector result;
  for (int i = 0; i < 16; ++i) result[i] = lane(i);
  return result;
}

inline void _mm_pause() { __builtin_ia32_pause(); }

inline __m512 _mm512_set1_ps(float x) {
  return lanes<__m512>([&](int) { return x; });
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return lanes<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

inline uint16_t _mm512_cmpnle_ps_mask(__m512 a, __m512 b) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a[i] <= b[i]) << i;
  return mask;
}

inline __m512i _mm512_cvtepu16_epi32(__m256i x) { return __builtin_convertvector(x, __m512i); }

inline __m512i _mm512_cvtepu8_epi32(__m128i x) { return __builtin_convertvector(x, __m512i); }
inline __m128i _mm512_cvtepi32_epi8(__m512i x) { return __builtin_convertvector(x, __m128i); }

inline __m512i _mm512_cvtepi8_epi32(__m128i x) { return (_mm512_cvtepu8_epi32(x) ^ 0x80) - 0x80; }

// Each lane adds four products of an unsigned byte of `a` and a signed byte of `b`.
inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int shift = 0; shift < 32; shift += 8)
    sums += (a >> shift & 0xff) * (((b >> shift & 0xff) ^ 0x80) - 0x80);
  return sums;
}

inline __m512i _mm512_set1_epi16(uint16_t x) { return __m512i(__m512bh{} + x); }

// Each half of a lane adds two products of an unsigned byte of `a` and a signed byte of `b`, and
// saturates.
inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  return lanes<__m512i>([&](int i) {
    auto product = [&](int byte) { return uint8_t(a[i] >> 8 * byte) * int8_t(b[i] >> 8 * byte); };
    auto half = [&](int byte) {
      return uint32_t(uint16_t(std::clamp(product(byte) + product(byte + 1), -32768, 32767)));
    };
    return half(0) | half(2) << 16;
  });
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return lanes<__m512i>([&](int i) {
    return int16_t(a[i]) * int16_t(b[i]) + int16_t(a[i] >> 16) * int16_t(b[i] >> 16);
  });
}

inline __m512 _mm512_cvtph_ps(__m256i x) {
  return lanes<__m512>([&](int i) { return float(std::bit_cast<_Float16>(uint16_t(x[i]))); });
}

inline __m256i _mm512_cvtps_ph(__m512 x, int) {
  return lanes<__m256i>([&](int i) { return std::bit_cast<uint16_t>(_Float16(x[i])); });
}

// The bfloat16 instructions read subnormals as zero.
inline __m512i flushed(__m512i bits) { return (bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits; }

inline __m256i _mm512_cvtneps_pbh(__m512 x) {
  __m512i bits = flushed(__m512i(x));
  __m512i rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, __m256i);
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  __m256i halves[] = {_mm512_cvtneps_pbh(lower), _mm512_cvtneps_pbh(upper)};
  return std::bit_cast<__m512bh>(halves);
}

// Each lane adds the product of its upper halves, then that of its lower halves.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto upper = [](__m512bh x) { return __m512(flushed(__m512i(x) & 0xffff0000)); };
  auto lower = [](__m512bh x) { return __m512(flushed(__m512i(x) << 16)); };
  return _mm512_fmadd_ps(lower(a), lower(b), _mm512_fmadd_ps(upper(a), upper(b), sums));
}

// AMX's registers. An instruction faults if one has no shape, or if its operands' shapes differ.
struct EmulatedTiles {
  uint16_t row_bytes[8];
  uint8_t rows[8];
  __m512i values[8][16];

  int rows_of(int tile) const {
    if (rows[tile] == 0 || rows[tile] > 16) __builtin_trap();
    return rows[tile];
  }

  void check_product(int sums, int a, int b) const {
    if (rows_of(sums) != rows_of(a) || row_bytes[a] != 4 * rows_of(b) ||
        row_bytes[sums] != row_bytes[b])
      __builtin_trap();
  }
};
inline thread_local EmulatedTiles emulated_tiles;

inline void _tile_release() { emulated_tiles = {}; }

inline void _tile_loadconfig(const void* shapes) {
  _tile_release();
  std::memcpy(emulated_tiles.row_bytes, static_cast<const char*>(shapes) + 16, 16);
  std::memcpy(emulated_tiles.rows, static_cast<const char*>(shapes) + 48, 8);
}

inline void _tile_zero(int tile) {
  std::fill_n(emulated_tiles.values[tile], emulated_tiles.rows_of(tile), __m512i{});
}

inline void _tile_loadd(int tile, const void* source, long stride) {
  for (int i = 0; i < emulated_tiles.rows_of(tile); ++i)
    std::memcpy(&emulated_tiles.values[tile][i], static_cast<const char*>(source) + i * stride,
                emulated_tiles.row_bytes[tile]);
}

inline void _tile_stored(int tile, void* target, long stride) {
  for (int i = 0; i < emulated_tiles.rows_of(tile); ++i)
    std::memcpy(static_cast<char*>(target) + i * stride, &emulated_tiles.values[tile][i],
                emulated_tiles.row_bytes[tile]);
}

// The products are added up among themselves first, so it matters where a square starts.
inline void _tile_dpbf16ps(int sums, int a, int b) {
  emulated_tiles.check_product(sums, a, b);
  auto& values = emulated_tiles.values;
  for (int row = 0; row < emulated_tiles.rows_of(sums); ++row) {
    __m512 total = {};
    for (int k = 0; k < emulated_tiles.rows_of(b); ++k)
      total =
          _mm512_dpbf16_ps(total, __m512bh(__m512i{} + values[a][row][k]), __m512bh(values[b][k]));
    values[sums][row] = __m512i(__m512(values[sums][row]) + total);
  }
}

// The bytes of `a` are signed, and those of `b` unsigned.
inline void _tile_dpbsud(int sums, int a, int b) {
  emulated_tiles.check_product(sums, a, b);
  auto& values = emulated_tiles.values;
  for (int row = 0; row < emulated_tiles.rows_of(sums); ++row)
    for (int k = 0; k < emulated_tiles.rows_of(b); ++k)
      values[sums][row] =
          _mm512_dpbusd_epi32(values[sums][row], values[b][k], __m512i{} + values[a][row][k]);
}
