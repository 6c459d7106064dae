// How a linear layer's matmul is divided into strips, chunks and tiles, for any type of weight.
#pragma once

#include "tile.h"
#include "tuning.h"

namespace polyrail {

// The outputs are cut into strips of kStripPanels panels. Each panel of a strip lies in a stream of
// its own, since a core draws more from memory on several streams than on one.
// In a gated layer, a strip's first half is gates and its second half the values that they gate.
struct Strips {
  int64_t in_features, out_features;
  bool gated;

  int64_t output_width() const { return gated ? out_features / 2 : out_features; }
  int64_t strip_outputs() const { return gated ? kStripColumns / 2 : kStripColumns; }
  int64_t strips() const { return ceil_div(output_width(), strip_outputs()); }

  struct Place {
    int64_t strip, column;
  };

  // Where row `feature` of the unpacked weight goes.
  Place place_of(int64_t feature) const {
    int64_t half = feature / output_width(), output = feature % output_width();
    return {output / strip_outputs(), half * strip_outputs() + output % strip_outputs()};
  }

  struct Features {
    int64_t first, count;
  };

  // The rows of the unpacked weight that go to a panel. The rest of it is padding.
  Features features_of(int64_t strip, int64_t panel) const {
    int64_t half = panel * kLanes / strip_outputs();
    int64_t output = strip * strip_outputs() + panel * kLanes % strip_outputs();
    return {half * output_width() + output,
            std::clamp<int64_t>(output_width() - output, 0, kLanes)};
  }
};

// The tile sizes of a Multiplier that works in vector registers.
struct VectorTiles {
  static constexpr int kMostRows = kTileRows;
  static constexpr int kJointSteps = 1;  // a chunk starts at a multiple of this
};

// The multiplication of one tile of rows by some steps of a strip.
struct Pass {
  int64_t first_row, rows, strip, first_step, steps;
  int64_t lead, pace;  // it prefetches from `lead` bytes on in each stream, `pace` bytes a step
  const Blocking& blocking;
  float* sums;  // [row][kStripColumns]: the pass of step 0 sets them, and others add
  bool alone;   // it is its block's only tile
};

}  // namespace polyrail
