// Elementary functions over vectors, accurate to about one float32 rounding.
#pragma once

#include "simd.h"

namespace polyrail {

template <class... Higher>
Vec polynomial(Vec x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return splat(constant);
  else
    return fma(polynomial(x, higher...), x, splat(constant));
}

// Exactly 1 at 0, and exactly 0 below -80, which keeps slow subnormals out of later products.
inline Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  x = min(splat(88.f), x);
  Vec rounded = fma(x, splat(1.44269504f), splat(kRounder));
  Vec n = rounded - kRounder;
  Vec rest = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec series = polynomial(rest, 1.f, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f);
  Vec two_to_n = Vec((Words(rounded) + 127) << 23);
  return x < -80.f ? Vec{} : series * two_to_n;
}

inline Vec tanh(Vec x) { return 1.f - 2.f / (exp(x + x) + 1.f); }

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// A cap of 0 means none.
inline Vec soft_capped(Vec x, float cap) { return cap == 0 ? x : cap * tanh(x / cap); }

// The standard normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
inline Vec normal_cdf(Vec x) {
  Vec z = abs(x) * 0.70710678f;
  Vec t = 1.f / fma(z, splat(0.3275911f), splat(1.f));
  Vec series =
      polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  Vec tail = 0.5f * t * series * exp(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kSquaredRelu, kClampedSilu };

constexpr float kSwigluLimit = 7, kSwigluAlpha = 1.702f;

inline Vec activate(Activation kind, Vec x) {
  switch (kind) {
    case Activation::kSilu:
      return x / (1.f + exp(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (1.f + exp(-1.59576912f * fma(0.044715f * x * x, x, x)));
    case Activation::kRelu:
      return max(Vec{}, x);
    case Activation::kSquaredRelu:
      return max(Vec{}, x) * max(Vec{}, x);
    case Activation::kClampedSilu:
      x = min(splat(kSwigluLimit), x);
      return x / (1.f + exp(-kSwigluAlpha * x));
    default:
      return x;
  }
}

// The factor that multiplies an activated gate.
inline Vec gated_value(Activation kind, Vec up) {
  if (kind != Activation::kClampedSilu) return up;
  return max(splat(-kSwigluLimit), min(splat(kSwigluLimit), up)) + 1.f;
}

}  // namespace polyrail
