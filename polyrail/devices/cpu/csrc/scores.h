// Helpers for one row of scores: its best entries, and its softmax.
#pragma once

#include <numeric>

#include "functions.h"

namespace polyrail {

// The largest of the values, or NaN if any of them is.
inline float largest(const float* values, int64_t count) {
  Vec best = splat(-kInfinity), invalid = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec value = load(values + i, count - i, -kInfinity);
    best = max(value, best);
    invalid = value == value ? invalid : value;
  }
  return max_of(best) + sum_of(invalid);
}

// Writes the ids of the `k` best values, best first. A NaN is best, and a tie goes to the lower id.
inline void select_best(const float* values, int64_t count, int64_t k, int32_t* ids) {
  if (k == 0) return;
  auto beats = [](float a, float b) { return a > b || (a != a && b == b); };
  auto before = [&](int32_t a, int32_t b) {
    return a < b ? !beats(values[b], values[a]) : beats(values[a], values[b]);
  };
  // Keep a heap of the best values so far, with the worst on top. Most later vectors hold nothing
  // better, and are skipped whole.
  std::iota(ids, ids + k, 0);
  std::make_heap(ids, ids + k, before);
  float bar = values[ids[0]];
  for (int64_t i = k; i < count; i += kLanes) {
    uint32_t lanes = lanes_above(load(values + i, count - i, -kInfinity), bar);
    for (; lanes != 0; lanes &= lanes - 1) {
      int64_t id = i + std::countr_zero(lanes);
      if (id >= count || !beats(values[id], bar)) continue;
      std::pop_heap(ids, ids + k, before);
      ids[k - 1] = id;
      std::push_heap(ids, ids + k, before);
      bar = values[ids[0]];
    }
  }
  std::sort_heap(ids, ids + k, before);
}

// Turns any of a row's scores, or a vector of them, into its log-probability.
class LogNormaliser {
 public:
  LogNormaliser(const float* values, int64_t count) : best_(largest(values, count)) {
    Vec sums = {};
    for (int64_t i = 0; i < count; i += kLanes)
      sums += exp(load(values + i, count - i, -kInfinity) - best_);
    log_sum_ = std::log(sum_of(sums));
  }

  auto operator()(auto score) const { return score - best_ - log_sum_; }

 private:
  float best_, log_sum_;
};

}  // namespace polyrail
