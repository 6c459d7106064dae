// Attention's two matmuls, for a tile of queries and the pages of one segment of keys.
#pragma once

#include "kv_cache.h"

namespace polyrail {

// A row of scores or of softmax weights has room for this many keys.
constexpr int kSegmentKeys = 256;

template <class W>
struct Page {
  const W *data, *values;
  int32_t first_key, end_key;
};

template <class W>
class AttentionProducts {
  using Input = typename Product<W>::Input;
  static constexpr int kDepth = KvLayout<W>::kDepth, kStepSize = KvLayout<W>::kStepSize;

 public:
  static constexpr int kMostRows = kTileRows;

  explicit AttentionProducts(const KvLayout<W>& layout) : layout(layout) {}

  // Multiplies `rows` queries by the keys of `count` pages.
  void score(int64_t rows, const Input* inputs, const Page<W>* pages, int64_t count,
             float* scores) const {
    with_constant<kMostRows>(rows,
                             [&](auto rows) { score_rows<rows>(inputs, pages, count, scores); });
  }

  // Multiplies the softmax weights by the pages' values. The rows of `sums` are `stride` apart.
  void mix(int64_t rows, const Input* weights, const Page<W>* pages, int64_t count, float* sums,
           int64_t stride) const {
    with_constant<kMostRows>(
        rows, [&](auto rows) { mix_rows<rows>(weights, pages, count, sums, stride); });
  }

 private:
  template <int Rows>
  [[gnu::noinline]] void score_rows(const Input* inputs, const Page<W>* pages, int64_t count,
                                    float* scores) const {
    constexpr int kPanels = kTilePanels<Rows>;
    int64_t stride = layout.padded_dim();
    for (int64_t first = 0; first < count; first += kPanels) {
      const W* keys[2 * kPanels];  // this tile's, and the next one's
      for (int panel = 0; panel < 2 * kPanels; ++panel)
        keys[panel] = pages[std::min(first + panel, count - 1)].data;
      Tile<W, Rows, kPanels> tile;
      tile.clear();
      for (int64_t d = 0; d < stride; d += kDepth)
        tile.step(inputs + d, stride, [&](int panel) {
          if constexpr (Rows < kTileRows) {  // as in decoding, when the pages come from memory
            __builtin_prefetch(keys[panel] + layout.values_offset() + d * kLanes);
            __builtin_prefetch(keys[kPanels + panel] + d * kLanes);
          }
          return keys[panel] + d * kLanes;
        });
      tile.write(scores + first * kLanes, kSegmentKeys);
    }
  }

  template <int Rows>
  void mix_rows(const Input* weights, const Page<W>* pages, int64_t count, float* sums,
                int64_t stride) const {
    constexpr int kPanels = kTilePanels<Rows>;
    int64_t panel = 0, panels = layout.value_panels();
    for (; panel + kPanels <= panels; panel += kPanels)
      mix_panels<Rows, kPanels>(weights, pages, count, panel, sums, stride);
    for (; panel < panels; ++panel) mix_panels<Rows, 1>(weights, pages, count, panel, sums, stride);
  }

  template <int Rows, int Panels>
  [[gnu::noinline]] void mix_panels(const Input* weights, const Page<W>* pages, int64_t count,
                                    int64_t first_panel, float* sums, int64_t stride) const {
    constexpr int kPanelSize = KvLayout<W>::kValuePanelSize;
    Tile<W, Rows, Panels> tile;
    tile.clear();
    for (int64_t page = 0; page < count; ++page, weights += kLanes) {
      const W* values = pages[page].values + first_panel * kPanelSize;
      int64_t token = 0, tokens = pages[page].end_key - pages[page].first_key;
      for (; token + kDepth <= tokens; token += kDepth)
        tile.step(weights + token, kSegmentKeys,
                  [&](int panel) { return values + panel * kPanelSize + token * kLanes; });
      if (token == tokens) continue;
      // The rest of this step is stale and may be NaN, which a weight of zero would not hide.
      W step[Panels][kStepSize] = {};
      for (int panel = 0; panel < Panels; ++panel)
        for (int i = 0; i < kStepSize; ++i)
          step[panel][i] =
              i % kDepth < tokens - token ? values[panel * kPanelSize + token * kLanes + i] : W{};
      tile.step(weights + token, kSegmentKeys, [&](int panel) { return step[panel]; });
    }
    tile.write(sums + first_panel * kLanes, stride);
  }

  const KvLayout<W> layout;
};

}  // namespace polyrail
