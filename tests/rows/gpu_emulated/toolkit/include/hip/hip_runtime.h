#pragma once

#include "emulation.h"

template <class T>
T __shfl_xor(T value, int distance) {
  return emulation::shuffle_xor(value, distance);
}
