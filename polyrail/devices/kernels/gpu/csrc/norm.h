// Adds the residual, then applies RMSNorm or LayerNorm. A block takes a row.
#pragma once

#include "matrix.h"
#include "reduce.h"

namespace polyrail {

template <int kWidth>
struct Norm {
  using Values = Pack<kWidth>;

  Elements x, residual, out, total;  // with no residual, `total` is `x`
  const Element *weight, *bias;
  bool centred;
  float eps;

  DEVICE void operator()() const {
    if (residual.data) add();
    float mean = centred ? average([](float value) { return value; }) : 0;
    float variance = average([=](float value) { return (value - mean) * (value - mean); });
    float scale = rsqrtf(variance + eps);
    for_each_pack<kWidth>(x.columns, [&](int column) {
      Values values = Values::load(total[blockIdx.x] + column);
      Values gains = Values::load(weight + column);
      Values shifts = bias ? Values::load(bias + column) : Values{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        values.set(i, (values[i] - mean) * scale * gains[i] + shifts[i]);
      values.store(out[blockIdx.x] + column);
    });
  }

  // A thread reads back only the sums that it wrote itself, so no barrier follows.
  DEVICE void add() const {
    for_each_pack<kWidth>(x.columns, [&](int column) {
      Values values = Values::load(x[blockIdx.x] + column);
      Values stream = Values::load(residual[blockIdx.x] + column);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.set(i, values[i] + stream[i]);
      values.store(total[blockIdx.x] + column);
    });
  }

  template <class Term>
  DEVICE float average(Term term) const {
    float sum = 0;
    for_each_pack<kWidth>(x.columns, [&](int column) {
      Values values = Values::load(total[blockIdx.x] + column);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += term(values[i]);
    });
    return over_block(sum, Sum{}) / x.columns;
  }
};

}  // namespace polyrail
