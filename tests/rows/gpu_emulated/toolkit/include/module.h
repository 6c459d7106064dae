// What an emulated module exports to the emulated driver, for each entry point.
#pragma once

namespace emulation {

// A message, or null on success.
using Error = const char*;

struct EntryPoint {
  unsigned argument_size;
  Error (*run)(unsigned grid_x, unsigned grid_y, unsigned threads, const void* argument);
};

}  // namespace emulation
