// Kernels in which one thread handles a whole row.
#pragma once

#include "functions.h"
#include "matrix.h"
#include "team.h"

namespace polyrail {

template <class W>
struct Embed {
  const int32_t* ids;
  Matrix<W> table;
  Matrix<float> out;

  void operator()(Team& team) const {
    team.for_each_row(out.rows, [&](int64_t row) {
      if (!team.in_range(ids[row], table.rows, "an id is outside the table")) return;
      for (int64_t i = 0; i < out.columns; i += kLanes)
        store(out[row] + i, load(table[ids[row]] + i, out.columns - i), out.columns - i);
    });
  }
};

struct Norm {
  Matrix<float> x, residual;
  const float *weight, *bias;
  bool centred;
  float eps;
  Matrix<float> out, total;

  void operator()(Team& team) const {
    team.for_each_row(x.rows, [&](int64_t row) { normalise(row); });
  }

 private:
  void normalise(int64_t row) const {
    int64_t width = x.columns;
    float* values = total[row];
    Vec sum = {}, squares = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec value = load(x[row] + i, width - i);
      if (residual) value += load(residual[row] + i, width - i);
      store(values + i, value, width - i);
      sum += value;
    }
    float mean = centred ? sum_of(sum) / width : 0;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec deviation = load(values + i, width - i, mean) - mean;
      squares = fma(deviation, deviation, squares);
    }
    float scale = 1 / std::sqrt(sum_of(squares) / width + eps);
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec y = (load(values + i, width - i) - mean) * scale * load(weight + i, width - i);
      store(out[row] + i, bias ? y + load(bias + i, width - i) : y, width - i);
    }
  }
};

struct GroupedNorm {
  Matrix<float> x, gate;
  bool gates_input;  // otherwise a gate multiplies the output
  const float* weight;
  int64_t weight_size, group_size;
  float eps;
  Matrix<float> out;

  void operator()(Team& team) const {
    team.for_each_row(x.rows, [&](int64_t row) {
      for (int64_t first = 0; first < x.columns; first += group_size) normalise(row, first);
    });
  }

 private:
  void normalise(int64_t row, int64_t first) const {
    float* values = out[row] + first;
    auto gate_at = [&](int64_t i) {
      return activate(Activation::kSilu, load(gate[row] + first + i, group_size - i));
    };
    Vec squares = {};
    for (int64_t i = 0; i < group_size; i += kLanes) {
      Vec value = load(x[row] + first + i, group_size - i);
      if (gate && gates_input) value *= gate_at(i);
      store(values + i, value, group_size - i);
      squares = fma(value, value, squares);
    }
    float scale = 1 / std::sqrt(sum_of(squares) / group_size + eps);
    const float* weights = weight ? weight + first % weight_size : nullptr;
    for (int64_t i = 0; i < group_size; i += kLanes) {
      Vec y = load(values + i, group_size - i) * scale;
      if (weights) y *= load(weights + i, group_size - i);
      store(values + i, gate && !gates_input ? y * gate_at(i) : y, group_size - i);
    }
  }
};

struct Activate {
  Matrix<float> x;
  Activation kind;
  bool gated;
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t width = out.columns;
    team.for_each_row(x.rows, [&](int64_t row) {
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec y = activate(kind, load(x[row] + i, width - i));
        if (gated) y *= gated_value(kind, load(x[row] + width + i, width - i));
        store(out[row] + i, y, width - i);
      }
    });
  }
};

struct Add {
  Matrix<float> x, y, out;

  void operator()(Team& team) const {
    int64_t width = out.columns;
    team.for_each_row(out.rows, [&](int64_t row) {
      for (int64_t i = 0; i < width; i += kLanes)
        store(out[row] + i, load(x[row] + i, width - i) + load(y[row] + i, width - i), width - i);
    });
  }
};

struct Gate {
  Matrix<float> x, gate;
  bool takes_sigmoid;
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t width = out.columns;
    team.for_each_row(out.rows, [&](int64_t row) {
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec factor = gate.columns == 1 ? splat(*gate[row]) : load(gate[row] + i, width - i);
        if (takes_sigmoid) factor = sigmoid(factor);
        store(out[row] + i, load(x[row] + i, width - i) * factor, width - i);
      }
    });
  }
};

struct Concat {
  Matrix<float> x, y, out;

  void operator()(Team& team) const {
    team.for_each_row(out.rows, [&](int64_t row) {
      std::copy_n(y[row], y.columns, std::copy_n(x[row], x.columns, out[row]));
    });
  }
};

struct Scale {
  Matrix<float> x;
  const float* row_factors;
  float factor;
  float soft_cap;  // 0 for none
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t width = out.columns;
    team.for_each_row(out.rows, [&](int64_t row) {
      float scale = row_factors ? factor * row_factors[row] : factor;
      for (int64_t i = 0; i < width; i += kLanes)
        store(out[row] + i, soft_capped(load(x[row] + i, width - i) * scale, soft_cap), width - i);
    });
  }
};

struct RopeAngles {
  const int32_t* positions;
  const float *frequencies, *stretches;
  float amplitude;
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t pairs = out.columns / 2;
    team.for_each_row(out.rows, [&](int64_t row) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        float frequency = frequencies[pair];
        if (stretches && pair > 0) frequency /= std::pow(stretches[row], float(pair) / (pairs - 1));
        float angle = float(positions[row]) * frequency;
        out[row][pair] = std::cos(angle) * amplitude;
        out[row][pairs + pair] = std::sin(angle) * amplitude;
      }
    });
  }
};

struct Rope {
  Matrix<float> q, k, angles;
  int64_t head_dim;
  bool interleaved;
  Matrix<float> q_out, k_out;

  void operator()(Team& team) const {
    team.for_each_row(q.rows, [&](int64_t row) {
      for (int64_t i = 0; i < q.columns; i += head_dim) turn(q[row] + i, row, q_out[row] + i);
      for (int64_t i = 0; i < k.columns; i += head_dim) turn(k[row] + i, row, k_out[row] + i);
    });
  }

 private:
  void turn(const float* __restrict head, int64_t row, float* __restrict out) const {
    int64_t pairs = angles.columns / 2;
    const float *cos = angles[row], *sin = cos + pairs;
    auto turn_pair = [&](int64_t pair, int64_t a, int64_t b) {
      out[a] = head[a] * cos[pair] - head[b] * sin[pair];
      out[b] = head[b] * cos[pair] + head[a] * sin[pair];
    };
    if (interleaved)
      for (int64_t pair = 0; pair < pairs; ++pair) turn_pair(pair, 2 * pair, 2 * pair + 1);
    else
      for (int64_t pair = 0; pair < pairs; ++pair) turn_pair(pair, pair, pairs + pair);
    std::copy(head + 2 * pairs, head + head_dim, out + 2 * pairs);
  }
};

}  // namespace polyrail
