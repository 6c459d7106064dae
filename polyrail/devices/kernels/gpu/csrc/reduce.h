// Reductions. Every thread of the warp or block must make the call, and each gets the result.
#pragma once

#include "platform.h"

namespace polyrail {

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE int operator()(int a, int b) const { return max(a, b); }
};

struct Min {
  DEVICE int operator()(int a, int b) const { return min(a, b); }
};

template <class T, class Combine>
DEVICE T over_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, shuffle_xor(value, distance));
  return value;
}

// An exclusive prefix sum over the warp.
DEVICE int sum_of_earlier_lanes(int value) {
  int earlier = 0;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    int other_half = shuffle_xor(value, distance);
    if (threadIdx.x & distance) earlier += other_half;
    value += other_half;
  }
  return earlier;
}

template <class T, class Combine>
DEVICE T over_block(T value, Combine combine) {
  __shared__ T of_warp[kMostThreads / kLanes];
  value = over_warp(value, combine);
  if (threadIdx.x % kLanes == 0) of_warp[threadIdx.x / kLanes] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kLanes; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // the next call writes here again
  return value;
}

}  // namespace polyrail
