// The layout of "compact" weights, which hold bfloat16 losslessly in 12 bits each.
//
// Nearly all the weights of one output have an exponent within 15 of the largest one. The lowest of
// those 16 exponents is the output's floor. A code is a sign, a 4-bit exponent counted from the
// floor, and the 7 bits of the fraction. About one weight in 10,000 lies under the floor. These
// outliers, called strays, are stored in full in a separate list.
#pragma once

#include <numeric>
#include <optional>

#include "dense.h"

namespace polyrail {

static_assert(Product<BFloat16>::kDepth == 2, "a lane holds a pair of one output's weights");

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// A strip's weights for two inputs, and for the eight of a step.
using StripPair = Shorts[kStripPanels];
using ExpandedStep = StripPair[4];

// One panel's weights for kInputs inputs: four vectors of 12-bit codes, stored in three vectors.
// Each of the three holds its own codes in place, and part of the fourth vector's codes in the 4
// free bits under the sign.
struct CompactStep {
  static constexpr int kInputs = 8;
  static constexpr uint16_t kSign = 0x8000, kExponent = 0x7f80, kCode = 0x87ff, kFree = 0x7800;
  using Expanded = Shorts[4];  // in the dense layout

  Shorts a, b, c;

  static CompactStep of(const Expanded& weights, Shorts floors) {
    auto code = [&](int i) { return (weights[i] - floors) & kCode; };
    CompactStep step{code(0), code(1), code(2)};
    Shorts missing = code(3) ^ step.fourth();
    step.a |= missing << 11 & kFree;
    step.b |= missing << 7 & kFree;
    step.c |= (missing & kSign) >> 1 | (missing & 0x0700) << 3;
    return step;
  }

  // Gathers the fourth vector's codes from the free bits. It skips masking the other bits, which is
  // faster, and `of` compensates for them when it packs.
  Shorts fourth() const {
    using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
    return Shorts(Words(a >> 11) ^ Words(b >> 7) ^ Words(Signed(c + c) >> 4));
  }

  // `step` is passed by value, so that the compiler need not reload it after each store.
  friend void expand(CompactStep step, Shorts floors, ExpandedStep& weights, int panel) {
    weights[0][panel] = (step.a & kCode) + floors;
    weights[1][panel] = (step.b & kCode) + floors;
    weights[2][panel] = (step.c & kCode) + floors;
    weights[3][panel] = (step.fourth() & kCode) + floors;
  }

  // Returns the floor for outputs whose highest exponent is `highest`, both as bfloat16 bits.
  static auto floor_under(auto highest) {
    constexpr uint16_t kReach = 15 << 7;
    return highest > kReach ? highest - kReach : 0;
  }
};

struct Stray {
  int32_t step;    // strays are sorted by step, and a step of kNever ends the list
  uint16_t place;  // among the values of an ExpandedStep
  uint16_t bits;

  static constexpr int32_t kNever = std::numeric_limits<int32_t>::max();
};

// A packed weight is bytes, in two parts:
//   steps  [panel][strip][step] of CompactStep
//   notes  [strip]: a vector of floors for each panel, and then the strays
// Every strip has the same space for its notes, which is derived from the weight's total size.
struct CompactLayout : Strips {
  static constexpr int64_t kFloorsBytes = kStripPanels * sizeof(Shorts);

  int64_t notes_bytes;

  static CompactLayout with_room(Strips strips, int64_t strays) {
    return {strips, kFloorsBytes + round_up((strays + 1) * sizeof(Stray), kCacheLine)};
  }
  static CompactLayout of_size(Strips strips, int64_t size) {
    return {strips, (size - CompactLayout{strips, 0}.size()) / strips.strips()};
  }

  int64_t steps() const { return in_features / CompactStep::kInputs; }
  int64_t step_bytes() const { return sizeof(CompactStep); }
  int64_t stream_size() const { return strips() * steps() * step_bytes(); }
  int64_t step_offset(int64_t strip, int64_t step) const {
    return (strip * steps() + step) * step_bytes();
  }
  int64_t notes_offset(int64_t strip) const {
    return kStripPanels * stream_size() + strip * notes_bytes;
  }
  int64_t stray_room() const { return (notes_bytes - kFloorsBytes) / int64_t(sizeof(Stray)) - 1; }
  int64_t size() const { return notes_offset(strips()); }
};

// Expands a strip's steps, in order.
class CompactReader {
 public:
  using Layout = CompactLayout;
  using Stored = uint8_t;
  using Step = ExpandedStep;

  CompactReader() = default;
  CompactReader(const CompactLayout& layout, const uint8_t* packed, int64_t strip)
      : steps_(packed + layout.step_offset(strip, 0)),
        stream_(layout.stream_size()),
        floors_(reinterpret_cast<const Shorts*>(packed + layout.notes_offset(strip))),
        stray_(reinterpret_cast<const Stray*>(floors_ + kStripPanels)) {}

  // Expands the next step. Only the requested panels of `weights` are valid afterwards.
  [[gnu::always_inline]] void read(ExpandedStep& weights, int first_panel = 0,
                                   int panels = kStripPanels) {
#pragma GCC unroll 4
    for (int panel = first_panel; panel < first_panel + panels; ++panel)
      expand(*reinterpret_cast<const CompactStep*>(steps_ + panel * stream_), floors_[panel],
             weights, panel);
    for (; stray_->step == step_; ++stray_) [[unlikely]]
      std::memcpy(reinterpret_cast<BFloat16*>(weights) + stray_->place, &stray_->bits, 2);
    steps_ += sizeof(CompactStep), ++step_;
  }

 private:
  const uint8_t* steps_;
  int64_t stream_;
  const Shorts* floors_;
  const Stray* stray_;
  int32_t step_ = 0;
};

// The layout for a weight, unless it would be slower or hardly smaller than the dense one.
inline std::optional<CompactLayout> compact_layout(Strips strips, Matrix<BFloat16> weight) {
  // A weight with more strays than this allows stays dense, because each stray costs a mispredicted
  // branch.
  constexpr int64_t kWeightsPerStray = 1024;
  if (weight.rows == 0 || weight.columns % CompactStep::kInputs != 0) return {};
  std::vector<int64_t> strays(strips.strips());
  for (int64_t feature = 0; feature < weight.rows; ++feature) {
    auto exponent = [&](int64_t k) -> uint16_t {
      return uint16_t(weight[feature][k]) & CompactStep::kExponent;
    };
    uint16_t highest = 0;
    for (int64_t k = 0; k < weight.columns; ++k) highest = std::max(highest, exponent(k));
    uint16_t floor = CompactStep::floor_under(highest);
    int32_t count = 0;
    for (int64_t k = 0; k < weight.columns; ++k) count += exponent(k) < floor;
    strays[strips.place_of(feature).strip] += count;
  }
  auto layout = CompactLayout::with_room(strips, std::ranges::max(strays));
  int64_t dense_bytes = DenseLayout<BFloat16>{strips}.size() * sizeof(BFloat16);
  if (std::reduce(strays.begin(), strays.end()) * kWeightsPerStray > weight.rows * weight.columns ||
      layout.size() > dense_bytes * 7 / 8)
    return {};
  return layout;
}

struct PackCompact {
  CompactLayout layout;
  Matrix<BFloat16> weight;
  uint8_t* packed;

  void operator()(Team& team) const {
    team.share(layout.strips(), [&](Worker& worker) {
      auto* dense = worker.scratch.reserve<CompactStep::Expanded>(kStripPanels * layout.steps());
      while (auto strip = worker.next_task()) {
        auto* floors = reinterpret_cast<Shorts*>(packed + layout.notes_offset(*strip));
        for (int panel = 0; panel < kStripPanels; ++panel)
          floors[panel] = pack_panel(*strip, panel, dense + panel * layout.steps());
        list_strays(team, dense, floors, reinterpret_cast<Stray*>(floors + kStripPanels));
      }
    });
  }

 private:
  // Returns the floors, and leaves the panel in `dense`.
  Shorts pack_panel(int64_t strip, int panel, CompactStep::Expanded* dense) const {
    lay_out_panel(weight, layout.features_of(strip, panel), reinterpret_cast<BFloat16*>(dense));
    Shorts highest = {};
    auto raise = [&](Shorts to) { highest = to > highest ? to : highest; };
    for (int64_t step = 0; step < layout.steps(); ++step)
      for (Shorts weights : dense[step]) raise(weights & CompactStep::kExponent);
    // Each 32-bit lane holds two weights of one output, so take the larger of its halves.
    raise(Shorts(Words(highest) << 16 | Words(highest) >> 16));
    Shorts floors = CompactStep::floor_under(highest);
    auto* steps = reinterpret_cast<CompactStep*>(packed + panel * layout.stream_size() +
                                                 layout.step_offset(strip, 0));
    for (int64_t step = 0; step < layout.steps(); ++step)
      steps[step] = CompactStep::of(dense[step], floors);
    return floors;
  }

  void list_strays(Team& team, const CompactStep::Expanded* dense, const Shorts* floors,
                   Stray* strays) const {
    int64_t count = 0;
    for (int32_t step = 0; step < layout.steps(); ++step)
      for (int vector = 0; vector < 4 * kStripPanels; ++vector) {
        int pair = vector / kStripPanels, panel = vector % kStripPanels;
        Shorts weights = dense[panel * layout.steps() + step][pair];
        auto under = (weights & CompactStep::kExponent) < floors[panel];
        // A true lane has all bits set, which is a NaN as a float, so `lanes_above` reports it.
        if (lanes_above(Vec(Ints(under) != 0), 0) == 0) continue;
        for (int i = 0; i < 2 * kLanes; ++i)
          if (under[i] && team.in_range(count, layout.stray_room(), "packed is too small"))
            strays[count++] = {step, uint16_t(vector * 2 * kLanes + i), weights[i]};
      }
    strays[count].step = Stray::kNever;
  }
};

inline void unpack_row(const CompactLayout& layout, const uint8_t* packed, int64_t feature,
                       float* target) {
  auto [strip, column] = layout.place_of(feature);
  const int panel = column / kLanes, lane = column % kLanes;
  CompactReader reader(layout, packed, strip);
  ExpandedStep weights;
  for (int64_t k = 0; k < layout.in_features; k += CompactStep::kInputs) {
    reader.read(weights, panel, 1);
    for (int i = 0; i < CompactStep::kInputs; ++i)
      target[k + i] = std::bit_cast<float>(weights[i / 2][panel][2 * lane + i % 2] << 16);
  }
}

}  // namespace polyrail
