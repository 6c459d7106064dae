// A linear layer in which each head has a matrix of its own, as in latent attention.
#pragma once

#include "linear.h"

namespace polyrail {

// The inputs of a head that lie past those of its matrix are copied to the front of its output.
template <class Multiplier>
struct HeadwiseLinear {
  Tuning tuning;
  typename Multiplier::Layout layout;
  Matrix<float> x;
  Matrix<typename Multiplier::Stored> packed;  // a row for each head
  Matrix<float> out;

  void operator()(Team& team) const {
    const int64_t heads = packed.rows, rows = tuning.block_rows(x.rows);
    const int64_t inputs = x.columns / heads, outputs = out.columns / heads;
    const int64_t copied = inputs - layout.in_features;
    team.share(ceil_div(x.rows, rows) * heads, [&](Worker& worker) {
      BlockProduct<Multiplier> product(layout, Activation::kNone, tuning, rows, worker.scratch);
      while (auto task = worker.next_task()) {
        int64_t head = *task % heads, first = *task / heads * rows;
        int64_t count = std::min(rows, x.rows - first);
        auto input_of = [&](int64_t row) { return x[first + row] + head * inputs; };
        auto output_of = [&](int64_t row) { return out[first + row] + head * outputs + copied; };
        product.load_block(packed[head], *task, count, input_of);
        for (int64_t strip = 0; strip < layout.strips(); ++strip)
          product.multiply(packed[head], nullptr, strip, output_of);
        for (int64_t row = 0; row < count; ++row)
          std::copy_n(input_of(row) + layout.in_features, copied, output_of(row) - copied);
      }
    });
  }
};

}  // namespace polyrail
