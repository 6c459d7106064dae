// The choices in a matmul that depend on the CPU, and that cannot change a bit of its result.
// Python times them on the host, in tuning.py.
#pragma once

#include "simd.h"

namespace polyrail {

// Where a prefetch puts the weights. A non-temporal one keeps them from evicting the KV cache and
// the Python interpreter, but on some CPUs it halves the memory's bandwidth.
enum class Prefetch { kIntoL2, kIntoL1, kNonTemporal };

// Prefetches the same place in each of some streams, which lie `stream_bytes` apart.
template <int Streams>
[[gnu::always_inline]] inline void prefetch(Prefetch hint, const void* first,
                                            int64_t stream_bytes) {
  auto with_locality = [&](auto locality) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int stream = 0; stream < Streams; ++stream)
      __builtin_prefetch(static_cast<const char*>(first) + stream * stream_bytes, 0, locality());
  };
  if (hint == Prefetch::kIntoL2) return with_locality(std::integral_constant<int, 2>{});
  if (hint == Prefetch::kIntoL1) return with_locality(std::integral_constant<int, 3>{});
  with_locality(std::integral_constant<int, 0>{});
}

// How a block of rows is multiplied: by one chunk of a strip at a time, in tiles of some rows.
struct Blocking {
  Prefetch prefetch;
  int64_t lead;  // the prefetch distance in bytes, if the block is a single tile
  int64_t chunk_bytes, tile_rows;
  bool unpacks;  // whether 4-bit codes are unpacked once for all tiles, and not by each
};

struct Tuning {
  // One or two rows are bound by memory, many by arithmetic, and a few by both.
  static constexpr int64_t kMostLoneRows = 2, kMostFewRows = 48;

  Blocking lone, few, many;
  int64_t most_block_rows;

  const Blocking& blocking(int64_t rows) const {
    return rows <= kMostLoneRows ? lone : rows <= kMostFewRows ? few : many;
  }

  // Returns the block size that divides `rows` into the fewest blocks, of nearly equal size.
  int64_t block_rows(int64_t rows) const {
    return round_up(ceil_div(rows, ceil_div(rows, most_block_rows)), many.tile_rows);
  }
};

}  // namespace polyrail
