// The kernels that write to the KV cache: RoPE fused with storing keys and values, and block
// copies.
#pragma once

#include "matrix.h"

namespace polyrail {

// A block takes one token's queries, keys or values. Any part may be absent: without angles this
// only stores, and without slots it is plain RoPE.
template <int kWidth>
struct RopeAndWrite {
  using Values = Pack<kWidth>;

  Elements q, q_out, k, k_out, v, v_out;
  const int* slots;
  Matrix<float> angles;  // cosines, then sines
  int head_dim;
  bool interleaved;

  DEVICE void operator()() const {
    int token = blockIdx.x, slot = slots ? slots[token] : token;
    if (blockIdx.y == 0) move(q[token], q_out[token], q.columns, angles.columns);
    if (blockIdx.y == 1) move(k[token], k_out[slot], k.columns, angles.columns);
    if (blockIdx.y == 2) move(v[token], v_out[slot], v.columns, 0);
  }

  DEVICE void move(const Element* from, Element* to, int columns, int rotary_dim) const {
    for_each_pack<kWidth>(columns, [&](int column) {
      int depth = column % head_dim;
      Values values = Values::load(from + column);
      if (depth < rotary_dim) values = turned(values, from + column - depth, depth);
      values.store(to + column);
    });
  }

  DEVICE Values turned(Values values, const Element* head, int depth) const {
    int pairs = angles.columns / 2;
    const float *cosines = angles[blockIdx.x], *sines = cosines + pairs;
    int across = depth < pairs ? depth + pairs : depth - pairs;
    // Load the other value of each RoPE pair. Interleaved pairs lie within one vector, unless a
    // vector is a single element.
    Values mates = Values::load(head + (!interleaved ? across : kWidth == 1 ? depth ^ 1 : depth));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      int pair = interleaved ? (depth + i) / 2 : min(depth, across) + i;
      bool first = interleaved ? (depth + i) % 2 == 0 : depth < pairs;
      float neighbour = mates[(i ^ 1) % kWidth], opposite = mates[i];
      float mate = interleaved ? neighbour : opposite;
      values.set(i, values[i] * cosines[pair] + (first ? -mate : mate) * sines[pair]);
    }
    return values;
  }
};

// A row of `keys` or `values` is a whole cache block here. A thread takes a pack of each, and
// loops if the grid has too few threads for the row.
template <int kWidth>
struct CopyBlocks {
  Elements keys, values;
  Matrix<int> sources, targets;

  DEVICE void operator()() const {
    int source = sources.data[blockIdx.x], target = targets.data[blockIdx.x];
    for (int column = (blockIdx.y * blockDim.x + threadIdx.x) * kWidth; column < keys.columns;
         column += gridDim.y * blockDim.x * kWidth) {
      Pack<kWidth>::load(keys[source] + column).store(keys[target] + column);
      Pack<kWidth>::load(values[source] + column).store(values[target] + column);
    }
  }
};

}  // namespace polyrail
