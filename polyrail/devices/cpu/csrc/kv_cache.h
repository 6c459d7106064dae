// The KV cache, stored so that attention's two products read it in place as panels (see tile.h).
#pragma once

#include <numeric>

#include "matrix.h"
#include "team.h"
#include "tile.h"

namespace polyrail {

// A page holds kLanes tokens of one KV head, and a block is [kv head][page].
// First come the page's keys, as one panel whose columns are tokens. Then come its values, as
// panels whose columns are the head's dimensions and whose steps run over the tokens. An int8 page
// ends with a float for each key, then one for each value: the scale of that token's codes.
//
// With latent attention, a value is the end of its key. A page then holds keys alone, and their
// values are rearranged into panels as they are needed.
template <class W>
struct KvLayout {
  static constexpr int kDepth = Product<W>::kDepth;
  static constexpr int kStepSize = kLanes * kDepth;
  static constexpr int kValuePanelSize = kLanes * kLanes;
  static constexpr int kScalesSize = kIsInt8<W> ? kLanes * sizeof(float) : 0;

  int64_t kv_heads, head_dim, block_size;
  int64_t latent_dim = 0;  // 0 for none

  int64_t padded_dim() const { return round_up(head_dim, kLanes); }
  int64_t block_pages() const { return ceil_div(block_size, kLanes); }
  int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }
  int64_t value_panels() const { return ceil_div(value_dim(), kLanes); }
  int64_t values_offset() const { return latent_dim ? 0 : padded_dim() * kLanes; }
  int64_t key_scales_offset() const { return values_offset() + padded_dim() * kLanes; }
  int64_t value_scales_offset() const {
    return key_scales_offset() + (latent_dim ? 0 : kScalesSize);
  }
  int64_t page_size() const { return value_scales_offset() + kScalesSize; }
  int64_t block_values() const { return kv_heads * block_pages() * page_size(); }
  int64_t page_offset(int64_t head, int64_t page) const {
    return (head * block_pages() + page) * page_size();
  }

  // Fills `value_panels()` panels from a page of latent keys.
  void extract_values(const W* page, W* values) const {
    for (int64_t d = 0; d < value_panels() * kLanes; ++d) {
      int64_t from = head_dim - latent_dim + std::min(d, latent_dim - 1);  // the rest is padding
      const W* source = page + from / kDepth * kStepSize + from % kDepth;
      W* target = values + d / kLanes * kValuePanelSize + d % kLanes * kDepth;
#pragma GCC unroll 16
      for (int token = 0; token < kLanes; ++token)
        target[token / kDepth * kStepSize + token % kDepth] = source[token * kDepth];
    }
  }
};

template <class W>
struct WriteKv {
  static constexpr int kDepth = KvLayout<W>::kDepth, kStepSize = KvLayout<W>::kStepSize;

  KvLayout<W> layout;
  Matrix<W> cache;
  Matrix<float> k, v;
  const int32_t* slots;

  void operator()(Team& team) const {
    team.for_each_row(k.rows, [&](int64_t row) {
      int64_t slot = slots[row], offset = slot % layout.block_size;
      if (!team.in_range(slot, cache.rows * layout.block_size, "a slot is outside the cache"))
        return;
      for (int64_t head = 0; head < layout.kv_heads; ++head) {
        W* page = cache[slot / layout.block_size] + layout.page_offset(head, offset / kLanes);
        write_key(k[row] + head * layout.head_dim, offset % kLanes, page);
        if (!layout.latent_dim) write_value(v[row] + head * layout.head_dim, offset % kLanes, page);
      }
    });
  }

 private:
  void write_key(const float* key, int64_t token, W* page) const {
    W* keys = page + token * kDepth;
    auto stored_key = prepare(key, page + layout.key_scales_offset(), token);
    for (int64_t d = 0; d < layout.head_dim; d += kLanes) {
      W narrow[kLanes];
      store(narrow, stored_key(d));
      for (int lane = 0; lane < kLanes; lane += kDepth)
        std::memcpy(keys + (d + lane) * kLanes, narrow + lane, kDepth * sizeof(W));
    }
  }

  void write_value(const float* value, int64_t token, W* page) const {
    W* values = page + layout.values_offset() + token / kDepth * kStepSize + token % kDepth;
    auto stored_value = prepare(value, page + layout.value_scales_offset(), token);
    for (int64_t d = 0; d < layout.head_dim; d += kLanes) {
      W narrow[kLanes];
      store(narrow, stored_value(d));
      for (int lane = 0; lane < kLanes; ++lane) values[d * kLanes + lane * kDepth] = narrow[lane];
    }
  }

  // Writes the head's scale if the cache is int8. Returns a function that gives the vector to store
  // at dimension `d`.
  auto prepare(const float* head, W* scales, int64_t token) const {
    auto given = [=, size = layout.head_dim](int64_t d) { return load(head + d, size - d); };
    if constexpr (kIsInt8<W>) {
      // `faults` becomes NaN if any input is not finite.
      Vec largest = {}, faults = {};
      for (int64_t d = 0; d < layout.head_dim; d += kLanes) {
        largest = max(abs(given(d)), largest);
        faults += given(d) * 0;
      }
      float scale = max_of(largest) * (1 / 127.f) + sum_of(faults);
      std::memcpy(scales + token * sizeof scale, &scale, sizeof scale);
      float divisor = std::max(scale, std::numeric_limits<float>::min());
      return [=](int64_t d) { return given(d) / divisor; };
    } else {
      return given;
    }
  }
};

// Assigns consecutive blocks of a temporary cache to each sequence, for attention without a KV
// cache.
struct AssignBlocks {
  const int32_t* lengths;
  int64_t block_size, keys;
  Matrix<int32_t> block_tables;
  int32_t* slots;

  void operator()(Team& team) const {
    int64_t key = 0, block = 0, most_keys = block_tables.columns * block_size;
    for (int64_t sequence = 0; sequence < block_tables.rows; ++sequence) {
      int64_t length = lengths[sequence], blocks = ceil_div(length, block_size);
      if (!team.in_range(length, std::min(most_keys, keys - key) + 1, kMismatch)) return;
      std::iota(block_tables[sequence], block_tables[sequence] + blocks, block);
      std::iota(slots + key, slots + key + length, block * block_size);
      key += length;
      block += blocks;
    }
    team.in_range(keys - key, 1, kMismatch);
  }

 private:
  static constexpr const char* kMismatch = "the lengths do not add up to the keys";
};

template <class W>
struct CopyBlocks {
  Matrix<W> cache;
  const int32_t *sources, *targets;
  int64_t count;

  void operator()(Team& team) const {
    team.for_each(count, [&](int64_t i) {
      if (team.in_range(sources[i], cache.rows, "a block is outside the cache") &&
          team.in_range(targets[i], cache.rows, "a block is outside the cache"))
        std::copy_n(cache[sources[i]], cache.columns, cache[targets[i]]);
    });
  }
};

}  // namespace polyrail
