// How a linear layer's matmul is divided into strips, chunks and tiles, for any type of weight.
#pragma once

#include "tile.h"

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

// A block of rows is multiplied by one chunk of a strip at a time. That chunk and the next one fit
// in the L2 cache.
constexpr int64_t kChunkBytes = 128 << 10;

// The tile sizes of a Multiplier that works in vector registers.
struct VectorTiles {
  static constexpr int kMostRows = kTileRows;
  static constexpr int kJointSteps = 1;  // a chunk starts at a multiple of this
};

// The multiplication of one tile of rows by some steps of a strip.
struct Pass {
  int64_t first_row, strip, first_step, steps;
  int64_t lead, pace;  // it prefetches from `lead` bytes on in each stream, `pace` bytes a step
  float* sums;         // [row][kStripColumns]: the pass of step 0 sets them, and others add
  bool alone;          // it is its block's only tile
};

constexpr int kIntoL1 = 3, kIntoL2 = 2, kReadOnce = 0;  // localities, for a prefetch

// Zen 4 shares a build with Zen 5, but it streams weights a quarter faster through its L2 cache
// than straight into L1, which is also smaller.
#if defined(__AVX512BF16__)
inline const bool kPrefersL2 = __builtin_cpu_is("amdfam19h");
#else
constexpr bool kPrefersL2 = false;
#endif

// The prefetch distance in bytes, which is enough to cover the memory's latency.
inline int64_t lone_tile_lead() { return kPrefersL2 ? 2048 : 1024; }

// A tile of one or two rows is its block's only tile, so nothing will read these weights again. A
// non-temporal prefetch keeps them from evicting the KV cache and the Python interpreter from the
// CPU's caches.
template <int Rows, int Locality = kIntoL2>
[[gnu::always_inline]] inline void prefetch_weights(const void* address) {
  constexpr int kLocality = 2 * Rows < kTileRows ? kReadOnce : Locality;
  if (kLocality != kIntoL2 && kPrefersL2) return __builtin_prefetch(address, 0, kIntoL2);
  __builtin_prefetch(address, 0, kLocality);
}

}  // namespace polyrail
