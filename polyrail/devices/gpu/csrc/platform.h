// All that differs between CUDA and HIP. A kernel is a struct of arguments with a call operator.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
// The runtime's header comes first, as older versions of this one rely on it.
#include <hip/hip_fp16.h>
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include <cmath>
#include <cstdint>

#define DEVICE __device__ __forceinline__

namespace polyrail {

constexpr int kLanes = POLYRAIL_LANES;
constexpr int kMostThreads = 256;  // a DCU's limit
static_assert(kLanes == 32 || kLanes == 64);

// The runtime's words for what went wrong, or null.
using Failure = const char*;

template <class Kernel>
__global__ void __launch_bounds__(kMostThreads) run(const Kernel kernel) {
  kernel();
}

#ifdef __HIP__

using Stream = hipStream_t;

inline Failure describe(hipError_t error) {
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}

template <class Kernel>
Failure find_on_device() {
  hipFuncAttributes attributes;
  return describe(hipFuncGetAttributes(&attributes, reinterpret_cast<const void*>(run<Kernel>)));
}

template <class Kernel>
Failure enqueue(Stream stream, dim3 grid, int threads, const Kernel& kernel) {
  (void)hipGetLastError();  // the runtime is torch's too, and may remember an error of its
  hipLaunchKernelGGL(run<Kernel>, grid, dim3(threads), 0, stream, kernel);
  return describe(hipGetLastError());
}

template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor(value, distance);
}

#else

using Stream = cudaStream_t;

inline Failure describe(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class Kernel>
Failure find_on_device() {
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(run<Kernel>)));
}

template <class Kernel>
Failure enqueue(Stream stream, dim3 grid, int threads, const Kernel& kernel) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = stream;
  return describe(cudaLaunchKernelEx(&config, run<Kernel>, kernel));
}

// The mask names every lane: blocks are whole warps, and no kernel shuffles where lanes diverge.
template <class T>
DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(0xffffffff, value, distance);
}

#endif

// Both runtimes take an empty grid for an error.
template <class Kernel>
Failure launch(Stream stream, dim3 grid, const Kernel& kernel, int threads = kMostThreads) {
  return grid.x == 0 || grid.y == 0 ? nullptr : enqueue(stream, grid, threads, kernel);
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace polyrail
