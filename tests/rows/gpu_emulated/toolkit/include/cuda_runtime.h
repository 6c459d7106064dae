// What nvcc and NVRTC define without being asked.
#pragma once

#include "emulation.h"

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != 0xffffffff) abort();  // only whole warps are emulated
  return emulation::shuffle_xor(value, distance);
}
