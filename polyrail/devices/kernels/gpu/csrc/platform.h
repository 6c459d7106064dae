// All that differs between CUDA and HIP. A kernel is a struct of arguments with a call operator.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
// The runtime's header comes first, as older versions of this one rely on it.
#include <hip/hip_fp16.h>
#define RUNTIME(name) hip##name
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define RUNTIME(name) cuda##name
#endif

#include <cmath>
#include <cstdint>

#define DEVICE __device__ __forceinline__

namespace polyrail {

constexpr int kLanes = POLYRAIL_LANES;
constexpr int kMostThreads = 256;  // a DCU's limit
static_assert(kLanes == 32 || kLanes == 64);

using Stream = RUNTIME(Stream_t);

// The runtime's error message, or null on success.
using Failure = const char*;

inline Failure describe(RUNTIME(Error_t) error) {
  return error == RUNTIME(Success) ? nullptr : RUNTIME(GetErrorString)(error);
}

// Asking for only one resident block keeps the compiler from spilling registers to fit more.
template <class Kernel>
constexpr int kResident = 1;

template <class Kernel>
__global__ void __launch_bounds__(kMostThreads, kResident<Kernel>) run(const Kernel kernel) {
  kernel();
}

template <class Kernel>
Failure find_on_device() {
  RUNTIME(FuncAttributes) attributes;
  void (*entry)(Kernel) = run<Kernel>;
  return describe(RUNTIME(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(entry)));
}

template <class Kernel>
Failure launch(Stream stream, dim3 grid, const Kernel& kernel, int threads = kMostThreads) {
  // The runtime would report an empty grid as an error.
  if (grid.x == 0 || grid.y == 0) return nullptr;
  // Clear the last error, because under HIP it may still be one of torch's.
  (void)RUNTIME(GetLastError)();
  run<<<grid, threads, 0, stream>>>(kernel);
  return describe(RUNTIME(GetLastError)());
}

// Every lane must make the call: blocks are whole warps, and no kernel shuffles where they diverge.
template <class T>
DEVICE T shuffle_xor(T value, int distance) {
#ifdef __HIP__
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(0xffffffff, value, distance);
#endif
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace polyrail
