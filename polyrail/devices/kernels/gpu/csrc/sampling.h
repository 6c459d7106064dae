// From logits to a token, with a block for each row. Top-k, top-p and the draw are one search, a
// radix selection, so nothing is sorted. It uses no atomics, so a seed always gives one token.
#pragma once

#include "matrix.h"
#include "reduce.h"

namespace polyrail {

constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits;

// Sums amounts by digit, in shared memory. Each thread adds to a column of its own.
struct Histogram {
  float columns[kDigits][kMostThreads], totals[kDigits];

  DEVICE void clear() {
    for (int digit = 0; digit < kDigits; ++digit) columns[digit][threadIdx.x] = 0;
  }

  DEVICE void add(int digit, float amount) { columns[digit][threadIdx.x] += amount; }

  DEVICE void sum_up() {
    __syncthreads();
    int lane = threadIdx.x % kLanes;
    for (int digit = threadIdx.x / kLanes; digit < kDigits; digit += kMostThreads / kLanes) {
      float sum = 0;
      for (int thread = lane; thread < kMostThreads; thread += kLanes)
        sum += columns[digit][thread];
      sum = over_warp(sum, Sum{});
      if (lane == 0) totals[digit] = sum;
    }
    __syncthreads();
  }

  DEVICE float total() const {
    float sum = 0;
    for (int digit = 0; digit < kDigits; ++digit) sum += totals[digit];
    return sum;
  }

  // Returns the digit at which the running total reaches `wanted`, and adds all earlier digits to
  // `passed`. If rounding keeps the total below `wanted`, it returns the last digit that is not
  // empty.
  DEVICE uint32_t advance(float& passed, float wanted) const {
    uint32_t chosen = 0;
    float reached = passed;
    for (int digit = 0; digit < kDigits; ++digit) {
      if (totals[digit] == 0) continue;
      chosen = digit;
      passed = reached;
      reached += totals[digit];
      if (reached >= wanted) break;
    }
    return chosen;
  }
};

// Maps a logit to an integer that grows as the logit falls. Adding zero makes -0 and +0 tie.
DEVICE uint32_t rank_of(float logit) {
  uint32_t bits = __float_as_uint(logit + 0.0f);
  return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

// The number of low bits of a rank that carry no information for this element type.
constexpr int kIdleRankBits = kIsSame<Element, BFloat16> ? 16 : kIsSame<Element, Half> ? 12 : 0;

enum class Order { kBestFirst, kById };

struct Sample {
  static constexpr int kNoToken = -1;

  Elements logits;
  Matrix<float> settings;
  int* tokens;

  DEVICE void operator()() const {
    int token = choose();
    if (threadIdx.x == 0) tokens[blockIdx.x] = token;
  }

  DEVICE int choose() const {
    const float* setting = settings[blockIdx.x];
    float temperature = setting[0], top_k = setting[1], top_p = setting[2], min_p = setting[3];
    float uniform = setting[4];

    float own_best = -infinity();
    int own_token = 0;
    for_each_token(0, logits.columns, [&](int token, float logit) {
      if (logit <= own_best) return;
      own_best = logit != logit ? infinity() : logit;
      own_token = token;
    });
    float best = over_block(own_best, Max{});
    if (fabsf(best) == infinity()) return kNoToken;
    if (temperature == 0) return over_block(own_best == best ? own_token : logits.columns, Min{});

    __shared__ Histogram histogram;
    uint32_t last_rank = 0xffffffff;
    auto weight = [&](float logit) {
      return rank_of(logit) <= last_rank ? expf((logit - best) / temperature) : 0;
    };
    if (top_k > 0)
      last_rank = search<Order::kBestFirst>(
          histogram, [](float) { return 1.0f; }, [=](float) { return top_k; });
    if (top_p < 1)
      last_rank =
          search<Order::kBestFirst>(histogram, weight, [=](float total) { return top_p * total; });
    return search<Order::kById>(
        histogram, [&](float logit) { return weight(logit) >= min_p ? weight(logit) : 0; },
        [=](float total) { return nextafterf(uniform * total, infinity()); });  // to exceed it
  }

  // Returns the rank or id at which the tokens' amounts, summed in that order, reach
  // `wanted_of(their sum)`. Each pass determines one digit of the result.
  template <Order kOrder, class AmountOf, class WantedOf>
  DEVICE uint32_t search(Histogram& histogram, AmountOf amount_of, WantedOf wanted_of) const {
    constexpr bool kById = kOrder == Order::kById;
    constexpr int kLastShift = kById ? 0 : kIdleRankBits;
    int first_shift = 32 - kDigitBits;
    while (kById && first_shift > 0 && logits.columns >> first_shift == 0)
      first_shift -= kDigitBits;

    uint32_t found = 0;
    float passed = 0, wanted = 0;
    int begin = 0, end = logits.columns;
    for (int shift = first_shift; shift >= kLastShift; shift -= kDigitBits) {
      histogram.clear();
      for_each_token(begin, end, [&](int token, float logit) {
        uint32_t digit = ((kById ? token : rank_of(logit)) ^ found) >> shift;
        if (digit < kDigits) histogram.add(digit, amount_of(logit));
      });
      histogram.sum_up();
      if (shift == first_shift) wanted = wanted_of(histogram.total());
      found |= histogram.advance(passed, wanted) << shift;
      if (kById) {
        begin = found;
        end = min(begin + (1 << shift), end);
      }
    }
    return found | ((1u << kLastShift) - 1);
  }

  // Each thread meets its tokens in order of id.
  template <class Visit>
  DEVICE void for_each_token(int begin, int end, Visit visit) const {
    const Element* row = logits[blockIdx.x];
    int packed_end = starts_vector(row + begin) ? end - (end - begin) % kVector : begin;
#pragma unroll 2
    for (int token = begin + threadIdx.x * kVector; token < packed_end;
         token += kMostThreads * kVector) {
      Pack<kVector> values = Pack<kVector>::load(row + token);
#pragma unroll
      for (int i = 0; i < kVector; ++i) visit(token + i, values[i]);
    }
#pragma unroll 4
    for (int token = packed_end + threadIdx.x; token < end; token += kMostThreads)
      visit(token, row[token]);
  }
};

}  // namespace polyrail
