// A GPU on one CPU thread. Each GPU thread is a fiber that runs until it meets a shuffle or a
// barrier. A warp gets as far ahead of the others as the barriers let it, and every other block
// runs its threads backwards, so that a missing barrier changes the result.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "module.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr unsigned kLanes = EMULATED_LANES, kMostThreads = 256;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  jmp_buf place;
  bool started;
  State state;
  uint32_t offered, received;
  unsigned partner;
  alignas(16) char stack[1 << 16];
};

inline Thread threads[kMostThreads];
inline jmp_buf scheduler;
inline void (*kernel)();
inline bool backwards;

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline void pause(State state) {
  threads[threadIdx.x].state = state;
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

inline void live() {
  for (;; pause(State::kDone)) kernel();
}

// Only a fiber's start uses ucontext, whose every switch is a system call.
inline void resume(unsigned index) {
  Thread& thread = threads[index];
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.place, 1);
  thread.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack;
  context.uc_stack.ss_size = sizeof thread.stack;
  makecontext(&context, live, 0);
  setcontext(&context);
}

inline unsigned count(State state, unsigned first, unsigned size) {
  return std::count_if(threads + first, threads + first + size,
                       [=](const Thread& thread) { return thread.state == state; });
}

inline unsigned in_turn(unsigned i, unsigned size) { return backwards ? size - 1 - i : i; }

inline Error run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kLanes; ++lane) resume(first + in_turn(lane, kLanes));
    unsigned shuffling = count(State::kAtShuffle, first, kLanes);
    if (shuffling == 0) return nullptr;
    if (shuffling < kLanes) return "some lanes missed a shuffle";
    for (unsigned i = first; i < first + kLanes; ++i) {
      if (threads[i].partner / kLanes != i / kLanes) return "a shuffle left its warp";
      threads[i].received = threads[threads[i].partner].offered;
    }
  }
}

inline Error run_block() {
  backwards = !backwards;
  for (unsigned warps = blockDim.x / kLanes;;) {
    for (unsigned warp = 0; warp < warps; ++warp)
      if (Error error = run_warp(in_turn(warp, warps) * kLanes)) return error;
    unsigned waiting = count(State::kAtBarrier, 0, blockDim.x);
    if (waiting == 0) return nullptr;
    if (waiting < blockDim.x) return "some threads missed a barrier";
  }
}

inline Error run_grid(dim3 grid, dim3 block) {
  if (block.x > kMostThreads || block.x % kLanes) return "a bad block";
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535) return "a bad grid";
  gridDim = grid, blockDim = block;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
      if (Error error = run_block()) {
        for (Thread& thread : threads) thread.started = false;
        return error;
      }
  return nullptr;
}

template <class Argument>
Argument argument_of(void (*)(Argument));

template <auto kEntry>
constexpr EntryPoint entry_point() {
  using Argument = decltype(argument_of(kEntry));
  return {sizeof(Argument), [](unsigned x, unsigned y, unsigned threads, const void* packed) {
            static Argument argument;
            memcpy(&argument, packed, sizeof argument);
            kernel = [] { kEntry(argument); };
            return run_grid(dim3(x, y), dim3(threads));
          }};
}

// The compiler's stand-in adds this to each entry point.
#define EXPORT_TO_DRIVER(name)                                                                    \
  extern "C" __attribute__((visibility("default"))) const emulation::EntryPoint name##_emulated = \
      emulation::entry_point<name>();

template <class T>
T shuffle_xor(T value, int distance) {
  Thread& thread = threads[threadIdx.x];
  thread.offered = bits_as<uint32_t>(value);
  thread.partner = threadIdx.x ^ distance;
  pause(State::kAtShuffle);
  return bits_as<T>(thread.received);
}

}  // namespace emulation

inline void __syncthreads() { emulation::pause(emulation::State::kAtBarrier); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) noexcept { return 1 / sqrtf(x); }
inline uint32_t __float_as_uint(float x) { return emulation::bits_as<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return emulation::bits_as<float>(x); }
