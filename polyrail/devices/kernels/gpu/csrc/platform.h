// All that differs between CUDA and HIP. NVRTC comes with no headers, not even the standard ones,
// so the kernels include none, and the little that they would need of them is defined here.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#define DEVICE __device__ __forceinline__

namespace polyrail {

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using int64_t = long long;

constexpr float kLargestFloat = 3.40282347e38f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

constexpr int kLanes = POLYRAIL_LANES;
constexpr int kMostThreads = 256;  // a DCU's limit
static_assert(kLanes == 32 || kLanes == 64, "a warp must have 32 or 64 lanes");

// Asking for only one resident block keeps the compiler from spilling registers to fit more.
template <class Kernel>
constexpr int kResident = 1;

// Every lane must make the call: blocks are whole warps, and no kernel shuffles where they diverge.
template <class T>
DEVICE T shuffle_xor(T value, int distance) {
#ifdef __HIP__
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(0xffffffff, value, distance);
#endif
}

// Conversions between a float and the bits of a float16. Ties go to the even value.
#if defined(__CUDACC__) && !defined(__HIP__)
DEVICE uint16_t to_half_bits(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE float from_half_bits(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#else
DEVICE uint16_t to_half_bits(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
DEVICE float from_half_bits(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
#endif

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace polyrail
