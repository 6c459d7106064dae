// The packed layout of the encodings that polyrail/ops/encodings.py describes.
#pragma once

#include "quantized.h"

namespace polyrail {

enum class Encoding { kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K, kMxfp4, kFp8 };

constexpr int bits_of(Encoding encoding) {
  using enum Encoding;
  if (encoding == kQ5_0 || encoding == kQ5_1 || encoding == kQ5_K) return 5;
  return encoding == kQ6_K ? 6 : encoding == kFp8 ? 8 : 4;
}
constexpr bool has_offsets(Encoding encoding) {
  using enum Encoding;
  return encoding == kQ4_1 || encoding == kQ5_1 || encoding == kQ4_K || encoding == kQ5_K;
}
constexpr bool has_multipliers(Encoding encoding) {
  using enum Encoding;
  return encoding == kQ4_K || encoding == kQ5_K || encoding == kQ6_K;
}

// A packed weight is bytes, in three parts:
//   codes        [panel][strip][step][bits vectors]
//   floats       [strip][group][the scale, and any offset][kStripColumns]
//   multipliers  [strip][step][2][kStripColumns] of int8, if the encoding has them
// A step's two multipliers are for its scale and its offset, or in Q6_K for its two halves.
struct EncodedLayout : QuantizedLayout {
  Encoding encoding;

  int64_t float_bytes() const {
    return encoding == Encoding::kMxfp4 ? 1 : encoding == Encoding::kFp8 ? 4 : 2;
  }
  int64_t group_floats() const { return has_offsets(encoding) ? 2 : 1; }
  int64_t group_bytes() const { return group_floats() * kStripColumns * float_bytes(); }
  int64_t floats_offset(int64_t strip, int64_t group) const {
    return scales_offset() + (strip * groups() + group) * group_bytes();
  }
  int64_t multipliers_offset(int64_t strip, int64_t step) const {
    return floats_offset(strips(), 0) + (strip * steps() + step) * 2 * kStripColumns;
  }
  int64_t size() const {
    return round_up(multipliers_offset(has_multipliers(encoding) ? strips() : 0, 0), kCacheLine);
  }
};

// It has a type of its own because it has another Multiplier. A step's codes are [input][kLanes].
struct Fp8Layout : EncodedLayout {};

// Unpacked, a step of one column is eight words, with the codes of four inputs in each.
constexpr int kStepWords = kStepInputs / 4;

// Packed, it is `Bits` words. With 4 or 5 bits, two words share one for their low nibbles, and a
// fifth word has the fifth bits of all. With 6 bits, the spare bits of three words hold a fourth.
template <int Bits>
void pack_words(const uint32_t (&words)[kStepWords], uint32_t (&packed)[Bits]) {
  for (int i = 0; i < kStepWords; ++i) {
    if constexpr (Bits == 6) {
      if (i % 4 < 3) packed[i - i / 4] = words[i] | (words[i | 3] >> i % 4 * 2 & 0x03030303) << 6;
    } else {
      packed[i / 2] |= (words[i] & 0x0f0f0f0f) << i % 2 * 4;
      if constexpr (Bits == 5) packed[4] |= (words[i] >> 4 & 0x01010101) << i;
    }
  }
}

template <int Bits>
[[gnu::always_inline]] inline void unpack_words(const uint8_t* packed, Words (&words)[kStepWords]) {
  auto stored = [&](int i) { return load_bits<Words>(packed + i * sizeof(Words)); };
#pragma GCC unroll 8
  for (int i = 0; i < kStepWords; ++i) {
    if constexpr (Bits == 6) {
      const int first = i / 4 * 3;
      words[i] = i % 4 < 3
                     ? stored(first + i % 4) & 0x3f3f3f3f
                     : (stored(first) >> 6 & 0x03030303) | (stored(first + 1) >> 4 & 0x0c0c0c0c) |
                           (stored(first + 2) >> 2 & 0x30303030);
    } else {
      words[i] = stored(i / 2) >> i % 2 * 4 & 0x0f0f0f0f;
      if constexpr (Bits == 5)
        words[i] |= (i < 4 ? stored(4) << (4 - i) : stored(4) >> (i - 4)) & 0x10101010;
    }
  }
}

// MXFP4's values, doubled, are integers from -12 to 12. These are those plus 12.
constexpr int kMxfp4Middle = 12;
constexpr uint8_t kMxfp4Values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// One step of one panel, in which a weight is `code * scale + offset`.
template <Encoding E>
struct IntegerStep {
  static constexpr int kBits = bits_of(E);
  static constexpr int kParts = E == Encoding::kQ6_K ? 2 : 1;  // each has a scale of its own

  Words codes[kStepWords];
  Vec scales[kParts], offsets[kParts];

  // `floats` and `multipliers` point at the first of the strip's columns.
  [[gnu::always_inline]] IntegerStep(const uint8_t* packed_codes, const uint8_t* floats,
                                     const uint8_t* multipliers, int64_t column) {
    unpack_words<kBits>(packed_codes, codes);
    if constexpr (E == Encoding::kMxfp4) {
      for (Words& word : codes) word = look_up_bytes(kMxfp4Values, word);
      scales[0] = Vec(Words(__builtin_convertvector(load(floats + column), Ints)) << 23) * 0.5f;
      offsets[0] = scales[0] * float(-kMxfp4Middle);
      return;
    }
    auto factor = [&](int which_float, int which_multiplier) {
      Vec value =
          load(reinterpret_cast<const Float16*>(floats) + which_float * kStripColumns + column);
      if constexpr (!has_multipliers(E)) return value;
      auto* integers = reinterpret_cast<const Int8<float>*>(multipliers);
      return value * load(integers + which_multiplier * kStripColumns + column);
    };
    for (int part = 0; part < kParts; ++part) {
      scales[part] = factor(0, part);
      offsets[part] = has_offsets(E) ? factor(1, 1) : scales[part] * float(-(1 << (kBits - 1)));
    }
  }
};

// Calls `run` with an encoding other than FP8 as a compile-time constant.
template <int Last = int(Encoding::kMxfp4), class Run>
void with_integer_encoding(Encoding encoding, const Run& run) {
  if constexpr (Last > 0)
    if (int(encoding) < Last) return with_integer_encoding<Last - 1>(encoding, run);
  run(std::integral_constant<Encoding, Encoding(Last)>{});
}

// `packed` must start as zeros, because the padding is never written.
struct PackEncoded {
  EncodedLayout layout;
  Matrix<uint8_t> codes, floats, multipliers;  // the last two as their bytes
  uint8_t* packed;

  void operator()(Team& team) const {
    team.for_each_row(codes.rows, [&](int64_t feature) {
      const Strips::Place place = layout.place_of(feature);
      switch (layout.bits) {
        case 4:
          pack_integers<4>(codes[feature], place);
          break;
        case 5:
          pack_integers<5>(codes[feature], place);
          break;
        case 6:
          pack_integers<6>(codes[feature], place);
          break;
        default:
          pack_fp8(codes[feature], place);
      }
      const int64_t size = layout.float_bytes();
      uint8_t* target = packed + layout.floats_offset(place.strip, 0) + place.column * size;
      for (int64_t i = 0; i < floats.columns / size; ++i)
        std::copy_n(floats[feature] + i * size, size, target + i * kStripColumns * size);
      for (int64_t i = 0, first = layout.multipliers_offset(place.strip, 0) + place.column;
           i < multipliers.columns; ++i)
        packed[first + i * kStripColumns] = multipliers[feature][i];
    });
  }

 private:
  template <int Bits>
  void pack_integers(const uint8_t* source, Strips::Place place) const {
    uint8_t* target = packed + layout.codes_offset(place);
    for (int64_t k = 0; k < codes.columns; k += kStepInputs) {
      uint32_t words[kStepWords], stored[Bits] = {};
      std::memcpy(words, source + k, sizeof words);
      pack_words(words, stored);
      for (int i = 0; i < Bits; ++i, target += sizeof(Words)) std::memcpy(target, stored + i, 4);
    }
  }

  void pack_fp8(const uint8_t* source, Strips::Place place) const {
    const int64_t lane = place.column % kLanes;
    uint8_t* target = packed + layout.codes_offset({place.strip, place.column - lane}) + lane;
    for (int64_t k = 0; k < codes.columns; ++k) target[k * kLanes] = source[k];
  }
};

inline void unpack_row(const EncodedLayout& layout, const uint8_t* packed, int64_t feature,
                       float* target) {
  const Strips::Place place = layout.place_of(feature);
  const int64_t lane = place.column % kLanes, column = place.column - lane;
  const uint8_t* codes = packed + layout.codes_offset({place.strip, column});
  with_integer_encoding(layout.encoding, [&](auto encoding) {
    for (int64_t at = 0; at < layout.steps(); ++at) {
      IntegerStep<encoding()> step(
          codes + at * layout.step_bytes(),
          packed + layout.floats_offset(place.strip, at / layout.group_steps),
          packed + layout.multipliers_offset(place.strip, at), column);
      for (int k = 0; k < kStepInputs; ++k) {
        const int part = k * step.kParts / kStepInputs,
                  code = step.codes[k / 4][lane] >> k % 4 * 8 & 255;
        *target++ = code * step.scales[part][lane] + step.offsets[part][lane];
      }
    }
  });
}

inline void unpack_row(const Fp8Layout& layout, const uint8_t* packed, int64_t feature,
                       float* target) {
  const Strips::Place place = layout.place_of(feature);
  const int64_t lane = place.column % kLanes;
  auto* codes = reinterpret_cast<const Float8*>(
      packed + layout.codes_offset({place.strip, place.column - lane}));
  for (int64_t k = 0; k < layout.in_features; ++k) {
    int64_t scales = layout.floats_offset(place.strip, k / kStepInputs / layout.group_steps);
    float scale = load_bits<float>(packed + scales + place.column * sizeof(float));
    target[k] = load(codes + k * kLanes)[lane] * kFloat8Factor * scale;
  }
}

}  // namespace polyrail
