// All the kernels. A kernel is a struct of arguments with a call operator. entry_points.py lists
// the variants to compile, and writes the source file, which is one `ENTRY_POINT` for each.
#pragma once

#include "activation.h"
#include "attention.h"
#include "kv_cache.h"
#include "norm.h"
#include "quantized.h"
#include "sampling.h"

using namespace polyrail;

// `packed_size` is the number of bytes that Python packs. The last argument is the kernel's type.
#define ENTRY_POINT(name, packed_size, ...)                                              \
  using name##_type = __VA_ARGS__;                                                       \
  static_assert(sizeof(name##_type) == packed_size, "entry_points.py has other fields"); \
  extern "C" __global__ void __launch_bounds__(kMostThreads, kResident<name##_type>)     \
      name(const name##_type kernel) {                                                   \
    kernel();                                                                            \
  }
