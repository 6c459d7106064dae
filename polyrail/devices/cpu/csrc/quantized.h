// The packed layout of quantised weights, which polyrail/ops/quantized.py describes.
#pragma once

#include "matrix.h"
#include "strips.h"
#include "team.h"

namespace polyrail {

// A step covers this many inputs. They share one activation scale, and in each column they share
// one weight scale.
constexpr int kStepInputs = 32;

enum class ScaleType { kFloat32, kFloat16, kBFloat16 };

// A packed weight is bytes, in four parts:
//   codes   [panel][strip][step][vector][kLanes][4]
//   scales  [strip][group][kStripColumns]
//   zeros   the same, unless symmetric
//   order   [in_features] of int32, if reordered
// A lane holds the codes of four consecutive inputs. At 4 bits, its high nibbles hold four more.
struct QuantizedLayout : Strips {
  int bits;
  int64_t group_steps;
  bool symmetric, reordered;
  ScaleType scale_type;
  int input_terms;  // how many 8-bit numbers add up to one input

  int64_t steps() const { return ceil_div(in_features, kStepInputs); }
  int64_t groups() const { return ceil_div(steps(), group_steps); }
  int64_t step_bytes() const { return kLanes * kStepInputs * bits / 8; }
  int64_t scale_bytes() const { return scale_type == ScaleType::kFloat32 ? 4 : 2; }
  int64_t stream_size() const { return strips() * steps() * step_bytes(); }
  int64_t scale_count() const { return strips() * groups() * kStripColumns; }

  int64_t scales_offset() const { return kStripPanels * stream_size(); }
  int64_t zeros_offset() const { return scales_offset() + scale_count() * scale_bytes(); }
  int64_t order_offset() const { return zeros_offset() + (symmetric ? 0 : scale_count()); }
  int64_t size() const {
    return round_up(order_offset() + (reordered ? 4 * in_features : 0), kCacheLine);
  }

  int64_t codes_offset(Place place) const {
    return place.column / kLanes * stream_size() + place.strip * steps() * step_bytes() +
           place.column % kLanes * 4;
  }
  int64_t scale_index(Place place, int64_t group) const {
    return (place.strip * groups() + group) * kStripColumns + place.column;
  }

  // The input that column `k` of the codes belongs to.
  int64_t input_of(const uint8_t* packed, int64_t k) const {
    return reordered ? load_bits<int32_t>(packed + order_offset() + 4 * k) : k;
  }

  template <int Panels>
  [[gnu::always_inline]] void load_scales(const uint8_t* source, Vec (&scales)[Panels]) const {
    auto load_as = [&]<class T>(T) {
      for (int panel = 0; panel < Panels; ++panel)
        scales[panel] = load(reinterpret_cast<const T*>(source) + panel * kLanes);
    };
    if (scale_type == ScaleType::kFloat16) [[likely]]
      return load_as(Float16{});
    scale_type == ScaleType::kBFloat16 ? load_as(BFloat16{}) : load_as(float{});
  }
};

// Follows the scales and zero points of some columns, step by step.
class GroupCursor {
 public:
  GroupCursor(const QuantizedLayout& layout, const uint8_t* packed, Strips::Place place,
              int64_t step)
      : group_steps_(layout.group_steps), scales_stride_(kStripColumns * layout.scale_bytes()) {
    // Most passes start at the first step, and are short enough for a division to show.
    int64_t group = step == 0 ? 0 : step / group_steps_, index = layout.scale_index(place, group);
    scales = packed + layout.scales_offset() + index * layout.scale_bytes();
    zeros = packed + layout.zeros_offset() + index;
    steps_left_ = (group + 1) * group_steps_ - step;
  }

  void next_step() {
    if (--steps_left_ > 0) return;
    steps_left_ = group_steps_;
    scales += scales_stride_;
    zeros += kStripColumns;
  }

  const uint8_t *scales, *zeros;

 private:
  const int64_t group_steps_, scales_stride_;
  int64_t steps_left_;
};

// `packed` must start as zeros, because the padding is never written.
struct PackQuantized {
  QuantizedLayout layout;
  Matrix<uint8_t> codes, scales, zeros;  // the scales as their bytes
  const int32_t* order;
  uint8_t* packed;

  void operator()(Team& team) const {
    team.for_each_row(codes.rows, [&](int64_t feature) {
      Strips::Place place = layout.place_of(feature);
      uint8_t* target = packed + layout.codes_offset(place);
      layout.bits == 4 ? pack_codes<4>(codes[feature], target)
                       : pack_codes<8>(codes[feature], target);
      pack_groups(feature, layout.scale_index(place, 0));
    });
    if (order)
      team.for_each_row(layout.in_features, [&](int64_t k) {
        if (team.in_range(order[k], layout.in_features, "the order names no input"))
          std::memcpy(packed + layout.order_offset() + 4 * k, order + k, 4);
      });
  }

 private:
  template <int Bits>
  void pack_codes(const uint8_t* source, uint8_t* target) const {
    constexpr int kLaneCodes = 32 / Bits;
    auto pack_lane = [&](const uint8_t* lane) {
      auto word = load_bits<uint32_t>(lane);
      if constexpr (Bits == 4) word |= load_bits<uint32_t>(lane + 4) << 4;
      std::memcpy(target, &word, sizeof word);
      target += sizeof(Words);
    };
    int64_t left = codes.columns;
    for (; left >= kLaneCodes; left -= kLaneCodes, source += kLaneCodes) pack_lane(source);
    uint8_t last[kLaneCodes] = {};
    std::copy_n(source, left, last);
    if (left > 0) pack_lane(last);
  }

  void pack_groups(int64_t feature, int64_t index) const {
    const int64_t groups = layout.groups(), size = layout.scale_bytes();
    uint8_t *all_scales = packed + layout.scales_offset(),
            *all_zeros = packed + layout.zeros_offset();
    for (int64_t group = 0; group < groups; ++group, index += kStripColumns) {
      for (int64_t byte = 0; byte < size; byte += 2)
        std::memcpy(all_scales + index * size + byte, scales[feature] + group * size + byte, 2);
      if (zeros) all_zeros[index] = zeros[feature][group];
    }
  }
};

inline void unpack_row(const QuantizedLayout& layout, const uint8_t* packed, int64_t feature,
                       float* target) {
  const Strips::Place place = layout.place_of(feature);
  const uint8_t* codes = packed + layout.codes_offset(place);
  auto code_at = [&](int64_t k) -> int {
    if (layout.bits == 8) return codes[k / 4 * sizeof(Words) + k % 4];
    return codes[k / 8 * sizeof(Words) + k % 4] >> (k & 4) & 15;
  };
  const int64_t group_size = layout.group_steps * kStepInputs, lane = place.column % kLanes;
  for (int64_t group = 0, k = 0; group < layout.groups(); ++group) {
    int64_t index = layout.scale_index(place, group);
    int64_t panel_scales = layout.scales_offset() + (index - lane) * layout.scale_bytes();
    Vec scales[1];
    layout.load_scales(packed + panel_scales, scales);
    int zero = layout.symmetric ? 1 << (layout.bits - 1) : packed[layout.zeros_offset() + index];
    for (; k < std::min(layout.in_features, (group + 1) * group_size); ++k)
      target[layout.input_of(packed, k)] = (code_at(k) - zero) * scales[0][lane];
  }
}

}  // namespace polyrail
