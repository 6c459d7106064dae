// `f(x)`, or `f(first half) * second half` where `out` is half as wide. A thread takes a pack.
#pragma once

#include "matrix.h"

namespace polyrail {

// In the order of `ActivationKind`.
enum class Function : int { kSilu, kGelu, kGeluTanh, kRelu };

DEVICE float apply(Function function, float x) {
  constexpr float kRootHalf = 0.70710678f, kRootTwoOverPi = 0.79788456f;
  switch (function) {
    case Function::kSilu:
      return x / (1 + expf(-x));
    case Function::kGelu:
      return 0.5f * x * (1 + erff(x * kRootHalf));
    case Function::kGeluTanh:
      return 0.5f * x * (1 + tanhf(kRootTwoOverPi * (x + 0.044715f * x * x * x)));
    default:
      return x < 0 ? 0 : x;
  }
}

template <int kWidth>
struct Activation {
  using Values = Pack<kWidth>;

  Elements x, out;
  Function function;

  DEVICE void operator()() const {
    int column = (blockIdx.y * blockDim.x + threadIdx.x) * kWidth;
    if (column >= out.columns) return;
    bool gated = x.columns > out.columns;
    Values values = Values::load(x[blockIdx.x] + column);
    Values up = gated ? Values::load(x[blockIdx.x] + out.columns + column) : Values{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      values.set(i, apply(function, values[i]) * (gated ? up[i] : 1));
    values.store(out[blockIdx.x] + column);
  }
};

}  // namespace polyrail
