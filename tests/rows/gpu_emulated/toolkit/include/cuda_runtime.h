#pragma once

#include "emulation.h"

using cudaStream_t = void*;
using cudaError_t = emulation::Error;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaFuncAttributes {};

inline cudaError_t cudaGetLastError() { return std::exchange(emulation::last_error, nullptr); }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return getenv("EMULATED_DRIVER_ERROR");
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xffffffff) abort();  // only whole warps are emulated
  return emulation::shuffle_xor(value, distance);
}
