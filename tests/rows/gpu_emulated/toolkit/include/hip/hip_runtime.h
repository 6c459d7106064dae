#pragma once

#include "emulation.h"

using hipStream_t = void*;
using hipError_t = emulation::Error;
constexpr hipError_t hipSuccess = nullptr;

struct hipFuncAttributes {};

inline hipError_t hipGetLastError() { return std::exchange(emulation::last_error, nullptr); }
inline const char* hipGetErrorString(hipError_t error) { return error; }

inline hipError_t hipFuncGetAttributes(hipFuncAttributes*, const void*) {
  return getenv("EMULATED_DRIVER_ERROR");
}

template <class T>
T __shfl_xor(T value, int distance) {
  return emulation::shuffle_xor(value, distance);
}
