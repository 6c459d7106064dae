#pragma once

#include "emulation.h"

inline _Float16 __float2half_rn(float x) { return _Float16(x); }
inline float __half2float(_Float16 x) { return x; }
inline uint16_t __half_as_ushort(_Float16 x) { return emulation::bits_as<uint16_t>(x); }
inline _Float16 __ushort_as_half(uint16_t x) { return emulation::bits_as<_Float16>(x); }
