// The one AVX-VNNI intrinsic that the kernels use, for hosts that have only AVX2.
#pragma once

#include <immintrin.h>

#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd

// Each lane adds four products of an unsigned byte of `a` and a signed byte of `b`.
inline __m256i emulated_dpbusd(__m256i sums, __m256i a, __m256i b) {
  using Lanes = unsigned __attribute__((vector_size(32)));
  Lanes total = Lanes(sums);
  for (int shift = 0; shift < 32; shift += 8)
    total += (Lanes(a) >> shift & 0xff) * (((Lanes(b) >> shift & 0xff) ^ 0x80) - 0x80);
  return __m256i(total);
}
