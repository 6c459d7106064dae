// Attention's two matmuls on AMX, for a bfloat16 cache, whose pages are already laid out as tiles.
//
// AMX rounds differently from the vector instructions, so it is used even for a single query. Each
// instruction sums 16 dimensions or the 16 keys of a page, whatever the other queries are.
#pragma once

#include "amx_tiles.h"
#include "attention_products.h"

namespace polyrail {

template <>
class AttentionProducts<BFloat16> {
  using Layout = KvLayout<BFloat16>;
  using Pages = const Page<BFloat16>*;

 public:
  static constexpr int kMostRows = kAmxRows;

  explicit AttentionProducts(const Layout& layout) : layout_(layout) {}

  // This also shapes the tiles for the `mix` that follows. Registers 0 and 1 hold sums, 2 holds the
  // queries or the softmax weights, and 3 and 4 hold keys or values.
  void score(int64_t rows, const BFloat16* inputs, Pages pages, int64_t count,
             float* scores) const {
    shape_tiles({{rows}, {rows}, {rows, kLanes * sizeof(BFloat16)}, {kPairs}, {kPairs}});
    const int64_t width = layout_.padded_dim();
    publish(inputs);
    for (int64_t page = 0; page < count; page += 2) {
      auto keys_of = [&](int offset) { return pages[std::min(page + offset, count - 1)].data; };
      _tile_zero(0);
      _tile_zero(1);
      for (int64_t d = 0; d < width; d += kLanes) {
        for (int offset = 0; rows < kTileRows && offset < 2; ++offset) {  // as in decoding
          prefetch_square(keys_of(offset) + layout_.values_offset() + d * kLanes);
          prefetch_square(keys_of(offset + 2) + d * kLanes);
        }
        add(inputs + d, width, keys_of(0) + d * kLanes, keys_of(1) + d * kLanes);
      }
      write(scores + page * kLanes, kSegmentKeys, page + 1 < count);
    }
  }

  void mix(int64_t, const BFloat16* weights, Pages pages, int64_t count, float* sums,
           int64_t stride) const {
    const int64_t panels = layout_.value_panels();
    for (int64_t panel = 0; panel < panels; panel += 2) {
      _tile_zero(0);
      _tile_zero(1);
      for (int64_t page = 0; page < count; ++page) {
        alignas(kCacheLine) Square spare[2];
        add(weights + page * kLanes, kSegmentKeys, values_of(pages[page], panel, spare[0]),
            values_of(pages[page], std::min(panel + 1, panels - 1), spare[1]));
      }
      write(sums + panel * kLanes, stride, panel + 1 < panels);
    }
  }

 private:
  static constexpr int kPairs = kLanes / 2;
  using Square = BFloat16[kLanes * kLanes];
  static_assert(Layout::kValuePanelSize == kLanes * kLanes);

  static void prefetch_square(const BFloat16* square) {
    for (size_t i = 0; i < kLanes * kLanes; i += kCacheLine / sizeof(BFloat16))
      __builtin_prefetch(square + i);
  }

  // The rest of a page that is not full is stale and may be NaN, which a weight of zero would not
  // hide. So such a page is copied to `spare`, with zeros there.
  const BFloat16* values_of(const Page<BFloat16>& page, int64_t panel, Square& spare) const {
    const BFloat16* values = page.values + panel * Layout::kValuePanelSize;
    const int tokens = page.end_key - page.first_key;
    if (tokens == kLanes) return values;
    for (int pair = 0; pair < kPairs; ++pair) {
      uint32_t kept = 2 * pair + 1 < tokens ? 0xffffffff : 2 * pair < tokens ? 0xffff : 0;
      Words both = load_bits<Words>(values + 2 * pair * kLanes) & kept;
      std::memcpy(spare + 2 * pair * kLanes, &both, sizeof both);
    }
    return spare;
  }

  static void add(const BFloat16* rows, int64_t stride, const BFloat16* first,
                  const BFloat16* second) {
    publish(first);
    publish(second);
    _tile_loadd(2, rows, stride * sizeof(BFloat16));
    _tile_loadd(3, first, kAmxRowBytes);
    _tile_dpbf16ps(0, 2, 3);
    _tile_loadd(4, second, kAmxRowBytes);
    _tile_dpbf16ps(1, 2, 4);
    publish(rows);
  }

  static void write(float* sums, int64_t stride, bool has_second) {
    _tile_stored(0, sums, stride * sizeof(float));
    if (has_second) _tile_stored(1, sums + kLanes, stride * sizeof(float));
    publish(sums);
  }

  const Layout layout_;
  TileLease lease_;
};

}  // namespace polyrail
