// Kernels that carry a state along each sequence: a causal convolution, and linear recurrences.
//
// Prompts and decoding take the same steps, one token after another, and states are stored as they
// are held, in float32. So a result does not depend on where a sequence is cut into steps.
#pragma once

#include "functions.h"
#include "matrix.h"
#include "team.h"

namespace polyrail {

// How a step's rows divide into sequences, and which slots of the state cache they read and write.
struct StateSlots {
  int64_t sequences, tokens;
  const int32_t* starts;
  Matrix<float> states;  // absent if every sequence is whole
  const int32_t *sources, *targets;

  // Null stands for a state of zeros, and for a state that is not to be kept.
  const float* before(int64_t sequence) const { return slot(sources, sequence); }
  float* after(int64_t row) const { return slot(targets, row); }

  bool are_valid(Team& team) const {
    auto is_slot = [&](int32_t slot) {
      return team.in_range(slot + 1, states.rows + 1, "a slot is outside the state cache");
    };
    for (int64_t sequence = 0; sequence < sequences; ++sequence)
      if (!team.in_range(starts[sequence], starts[sequence + 1], "a sequence has no tokens") ||
          !team.in_range(starts[sequence + 1], tokens + 1, "a sequence runs past the tokens"))
        return false;
    return !states || (std::all_of(sources, sources + sequences, is_slot) &&
                       std::all_of(targets, targets + tokens, is_slot));
  }

 private:
  float* slot(const int32_t* slots, int64_t i) const {
    return states && slots[i] >= 0 ? states[slots[i]] : nullptr;
  }
};

// A state is the sequence's last inputs, as [taps - 1][channels].
struct CausalConv {
  static constexpr int64_t kTaskChannels = 512;

  StateSlots slots;
  Matrix<float> x, weight;  // `weight` is [taps][channels]
  const float* bias;
  Activation activation;
  Matrix<float> out;

  void operator()(Team& team) const {
    if (!slots.are_valid(team)) return;
    int64_t pieces = ceil_div(x.columns, kTaskChannels);
    team.for_each(slots.sequences * pieces, [&](int64_t task) {
      int64_t first = task % pieces * kTaskChannels;
      convolve(task / pieces, first, std::min(x.columns, first + kTaskChannels));
    });
  }

 private:
  void convolve(int64_t sequence, int64_t first, int64_t end) const {
    const int64_t start = slots.starts[sequence], kept = weight.rows - 1;
    const float* earlier = slots.before(sequence);
    for (int64_t row = start; row < slots.starts[sequence + 1]; ++row) {
      float* target = slots.after(row);
      for (int64_t i = first; i < end; i += kLanes) {
        Vec sum = bias ? load(bias + i, end - i) : Vec{};
        for (int64_t tap = 0; tap <= kept; ++tap) {
          int64_t from = row - kept + tap;
          Vec input = from >= start ? load(x[from] + i, end - i)
                      : earlier     ? load(earlier + (from - start + kept) * x.columns + i, end - i)
                                    : Vec{};
          sum = fma(input, load(weight[tap] + i, end - i), sum);
          if (target && tap > 0) store(target + (tap - 1) * x.columns + i, input, end - i);
        }
        store(out[row] + i, activate(activation, sum), end - i);
      }
    }
  }
};

// The columns of a head's matrix do not affect one another. They are cut into tiles that fit the
// L1 cache, and a state is [head][tile][key dimension][column].
struct RecurrenceShape {
  static constexpr int kTileVectors = 4, kTileColumns = kTileVectors * kLanes;

  int64_t heads, groups, key_dim, value_dim;

  int64_t tiles() const { return ceil_div(value_dim, kTileColumns); }
  int64_t tile_size() const { return key_dim * kTileColumns; }
  int64_t state_size() const { return heads * tiles() * tile_size(); }
};

// The gated delta rule if `beta` is given, and otherwise Mamba2's selective scan.
struct LinearRecurrence {
  static constexpr int kVectors = RecurrenceShape::kTileVectors;
  static constexpr int kColumns = RecurrenceShape::kTileColumns;

  RecurrenceShape shape;
  StateSlots slots;
  Matrix<float> q, k, v, dt, beta;
  const float *skip, *a_log, *dt_bias;
  float min_time_step, max_time_step;
  Matrix<float> out;

  void operator()(Team& team) const {
    if (!slots.are_valid(team)) return;
    int64_t tiles = shape.heads * shape.tiles();
    team.share(slots.sequences * tiles, [&](Worker& worker) {
      float* own = worker.scratch.reserve<float>(shape.tile_size());
      while (auto task = worker.next_task()) scan(*task / tiles, *task % tiles, own);
    });
  }

 private:
  // The state moves from its slot to `own` and on to its targets as it is updated, with no copies.
  void scan(int64_t sequence, int64_t tile, float* own) const {
    const int64_t offset = tile * shape.tile_size();
    const float* source = slots.before(sequence);
    if (!source) std::fill_n(own, shape.tile_size(), 0.f);
    const float* state = source ? source + offset : own;
    for (int64_t row = slots.starts[sequence]; row < slots.starts[sequence + 1]; ++row) {
      float* target = slots.after(row);
      float* next = target ? target + offset : own;
      advance(row, tile / shape.tiles(), tile % shape.tiles() * kColumns, state, next);
      state = next;
    }
  }

  void advance(int64_t row, int64_t head, int64_t column, const float* state, float* next) const {
    const int64_t group = head / (shape.heads / shape.groups), key_dim = shape.key_dim;
    const int64_t first = head * shape.value_dim + column, left = shape.value_dim - column;
    const float *query = q[row] + group * key_dim, *key = k[row] + group * key_dim;
    const float step =
        std::clamp(softplus(dt[row][head] + dt_bias[head]), min_time_step, max_time_step);
    const float decay = exp(splat(-std::exp(a_log[head]) * step))[0];

    Vec values[kVectors] = {}, writes[kVectors] = {}, reads[kVectors] = {};
    for (int i = 0; i < kVectors && i * kLanes < left; ++i)
      values[i] = load(v[row] + first + i * kLanes, left - i * kLanes);
    if (beta) {
      // The key's scale is applied to the sums, so the key itself is never rewritten.
      const float key_scale = inverse_length(key), strength = sigmoid(splat(beta[row][head]))[0];
      for (int64_t d = 0; d < key_dim; ++d)
        for (int i = 0; i < kVectors; ++i)
          writes[i] = fma(load(state + d * kColumns + i * kLanes), splat(key[d]), writes[i]);
      for (int i = 0; i < kVectors; ++i)
        writes[i] = (values[i] - writes[i] * (decay * key_scale)) * (strength * key_scale);
    } else {
      for (int i = 0; i < kVectors; ++i) writes[i] = values[i] * step;
    }
    for (int64_t d = 0; d < key_dim; ++d) {
      const Vec key_part = splat(key[d]), query_part = splat(query[d]);
      for (int i = 0; i < kVectors; ++i) {
        Vec updated = fma(writes[i], key_part, load(state + d * kColumns + i * kLanes) * decay);
        store(next + d * kColumns + i * kLanes, updated);
        reads[i] = fma(updated, query_part, reads[i]);
      }
    }
    const float query_scale = beta ? inverse_length(query) / std::sqrt(float(key_dim)) : 1;
    for (int i = 0; i < kVectors && i * kLanes < left; ++i) {
      Vec y = skip ? fma(values[i], splat(skip[head]), reads[i]) : reads[i] * query_scale;
      store(out[row] + first + i * kLanes, y, left - i * kLanes);
    }
  }

  static float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

  float inverse_length(const float* x) const {
    Vec squares = {};
    for (int64_t d = 0; d < shape.key_dim; d += kLanes) {
      Vec value = load(x + d, shape.key_dim - d);
      squares = fma(value, value, squares);
    }
    return 1 / std::sqrt(sum_of(squares) + 1e-6f);
  }
};

}  // namespace polyrail
