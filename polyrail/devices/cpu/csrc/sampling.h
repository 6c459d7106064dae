// From logits to tokens. One thread takes a whole row, and nothing is fully sorted.
#pragma once

#include <numeric>

#include "functions.h"
#include "matrix.h"
#include "scores.h"
#include "team.h"

namespace polyrail {

struct EditLogits {
  Matrix<float> logits;
  Matrix<int32_t> places;
  Matrix<float> edits, out;

  void operator()(Team& team) const {
    team.for_each(out.rows, [&](int64_t row) { std::copy_n(logits[row], out.columns, out[row]); });
    team.for_each_row(places.rows, [&](int64_t i) {
      int32_t row = places[i][0], token = places[i][1];
      if (!team.in_range(row, out.rows, "an edit is outside the logits") ||
          !team.in_range(token, out.columns, "an edit is outside the logits"))
        return;
      float biased = logits[row][token] + edits[i][0], repetition = edits[i][1];
      out[row][token] = (biased < 0 ? biased * repetition : biased / repetition) - edits[i][2];
    });
  }
};

struct Sample {
  static constexpr int32_t kNoToken = -1;

  Matrix<float> logits, settings;
  int32_t* tokens;

  void operator()(Team& team) const {
    team.share(logits.rows, [&](Worker& worker) {
      float* weights = worker.scratch.reserve<float>(round_up(logits.columns, kLanes));
      while (auto row = worker.next_task())
        tokens[*row] = draw(logits[*row], settings[*row], weights);
    });
  }

 private:
  int32_t draw(const float* row, const float* setting, float* weights) const {
    float temperature = setting[0], top_k = setting[1], top_p = setting[2], min_p = setting[3];
    int64_t size = logits.columns;
    float best = largest(row, size);
    if (!std::isfinite(best)) return kNoToken;
    if (temperature == 0) return std::find(row, row + size, best) - row;

    for (int64_t i = 0; i < size; i += kLanes)
      store(weights + i, exp((load(row + i, size - i, -kInfinity) - best) / temperature));
    auto one_at = [](int64_t) { return splat(1); };
    auto weight_at = [&](int64_t i) { return load(weights + i); };
    float floor = -std::numeric_limits<float>::max();
    if (top_k > 0) floor = highest_floor(row, floor, best, top_k, one_at);
    if (top_p < 1)
      floor = highest_floor(row, floor, best, top_p * sum_from(row, floor, weight_at), weight_at);
    for (int64_t i = 0; i < size; i += kLanes) {
      Vec weight = load(row + i, size - i) >= floor ? weight_at(i) : Vec{};
      store(weights + i, weight >= min_p ? weight : Vec{});
    }
    return invert_distribution(weights, setting[4]);
  }

  // The sum of `amount_at` over the tokens whose logit is at least `floor`.
  template <class AmountAt>
  float sum_from(const float* row, float floor, AmountAt amount_at) const {
    Vec sums = {};
    for (int64_t i = 0; i < logits.columns; i += kLanes)
      sums += load(row + i, logits.columns - i, -kInfinity) >= floor ? amount_at(i) : Vec{};
    return sum_of(sums);
  }

  // Finds the highest logit threshold that still keeps an amount of `wanted`. It bisects over the
  // floats, treated as ordered integers.
  template <class AmountAt>
  float highest_floor(const float* row, float lowest, float highest, float wanted,
                      AmountAt amount_at) const {
    auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    auto to_float = [&](int64_t rank) { return std::bit_cast<float>(flip(rank)); };
    int64_t low = flip(std::bit_cast<int32_t>(lowest)),
            high = flip(std::bit_cast<int32_t>(highest));
    while (low < high) {
      int64_t middle = std::midpoint(high, low);
      if (sum_from(row, to_float(middle), amount_at) >= wanted)
        low = middle;
      else
        high = middle - 1;
    }
    return to_float(low);
  }

  // Both passes add in the same order, so the second always reaches its target.
  int32_t invert_distribution(const float* weights, float uniform) const {
    double total = 0, passed = 0;
    for (int64_t i = 0; i < logits.columns; i += kLanes) total += sum_of(load(weights + i));
    double target = uniform * total;
    int32_t chosen = kNoToken;
    for (int64_t i = 0; i < logits.columns; i += kLanes) {
      float here = sum_of(load(weights + i));
      if (passed + here > target) {
        for (int64_t token = i; token < i + kLanes && passed <= target; passed += weights[token++])
          if (weights[token] > 0) chosen = token;
        break;
      }
      passed += here;
    }
    return chosen;
  }
};

}  // namespace polyrail
