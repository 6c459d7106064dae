// Paged attention for one query a sequence. `Attend` cuts the sequences' keys into pieces of about
// one size, and `Merge` folds each sequence's results. The grid depends only on shapes, and only
// the device reads the lengths, so a recorded launch stays right and stays balanced.
#pragma once

#include "matrix.h"
#include "reduce.h"

namespace polyrail {

constexpr int kDecodeThreads = 128;
constexpr int kChunkKeys = 64;  // a piece is a whole number of chunks

// The pieces of one sequence are consecutive.
struct Span {
  int first, count;
};

struct Decode {
  Elements q, keys, values;  // a row of the cache is one slot
  Matrix<int> block_tables;
  const int* lengths;
  const float* slopes;
  Elements relative_bias;  // its middle row is for the query's own position
  Matrix<float> results;   // for each piece and head: weighted values, best score, weight
  Span* spans;             // for each sequence, from `Attend` to `Merge`
  Elements out;
  int heads, group, head_dim, block_size, window;
  int splits;     // the grid has a piece for each sequence, and this many more
  int team_size;  // see `Attend`
  float scale, soft_cap;

  struct Piece {
    int sequence;
    Span span;  // of the whole sequence
    int begin, end;
  };

  DEVICE int visible_keys(int sequence) const {
    return window > 0 ? min(lengths[sequence], window) : lengths[sequence];
  }

  DEVICE int chunks_of(int sequence) const {
    return max(ceil_div(visible_keys(sequence), kChunkKeys), 1);
  }

  // Finds the sequence and the keys of a piece. Every warp works this out for itself, with a run of
  // sequences to each lane, which saves a launch. A piece holds up to a `splits`th of all the
  // chunks. Rounding up adds less than one piece for each sequence, so the grid has enough of them.
  DEVICE Piece find_piece(int index) const {
    int run = ceil_div(q.rows, kLanes);
    int run_begin = threadIdx.x % kLanes * run, run_end = min(run_begin + run, q.rows);
    int chunks_in_run = 0, pieces_in_run = 0;
    for (int s = run_begin; s < run_end; ++s) chunks_in_run += chunks_of(s);
    int most_chunks = ceil_div(over_warp(chunks_in_run, Sum{}), splits);
    auto pieces_of = [&](int sequence) { return ceil_div(chunks_of(sequence), most_chunks); };
    for (int s = run_begin; s < run_end; ++s) pieces_in_run += pieces_of(s);

    // The piece belongs to the last sequence that starts at or before it.
    int sequence = 0, first = 0, next = sum_of_earlier_lanes(pieces_in_run);
    for (int s = run_begin; s < run_end && next <= index; ++s) {
      sequence = s;
      first = next;
      next += pieces_of(s);
    }
    sequence = over_warp(sequence, Max{});
    Span span{over_warp(first, Max{}), pieces_of(sequence)};

    int length = lengths[sequence], size = ceil_div(chunks_of(sequence), span.count) * kChunkKeys;
    int begin = length - visible_keys(sequence) + min(index - span.first, span.count) * size;
    return {sequence, span, begin, min(begin + size, length)};
  }

  DEVICE float* result_of(int piece, int head) const {
    return results[int64_t(piece) * heads + head];
  }

  // Returns the score scaled for a base-2 softmax, because the hardware computes exp2 directly.
  DEVICE float score(float product, float slope, int head, int ahead) const {
    constexpr float kLog2E = 1.44269504f;
    float scaled = product * scale;
    if (soft_cap > 0) scaled = tanhf(scaled / soft_cap) * soft_cap;
    if (relative_bias.data) scaled += relative_bias[max(relative_bias.rows / 2 + ahead, 0)][head];
    return (scaled + slope * ahead) * kLog2E;
  }
};

// A thread block takes one piece of the keys for up to `kHeads` query heads of one KV head, so
// those heads share each load. Its threads form teams of neighbouring lanes. A team takes one key,
// and each of its lanes takes `kDepth` values of that key.
template <int kWidth, int kHeads>
struct Attend : Decode {
  static constexpr int kDepth = 8;
  static constexpr int kKeys =
      // How many keys a team has in flight at once, which the registers limit.
      kWidth == 8 ? 4 : 2;

  // One lane's part of a key or a value.
  struct Slice {
    Pack<kWidth> packs[kDepth / kWidth];

    DEVICE float operator[](int i) const { return packs[i / kWidth][i % kWidth]; }
  };

  // One lane's part of a head: its query, and a running softmax over its team's keys.
  struct Head {
    float query[kDepth], slope;
    float best = -kLargestFloat, weight = 0, sums[kDepth] = {};

    DEVICE void absorb(const float (&scores)[kKeys], const Slice (&v)[kKeys]) {
      float before = best;
#pragma unroll
      for (int key = 0; key < kKeys; ++key) best = fmaxf(best, scores[key]);
      rescale(exp2f(before - best));
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        float share = exp2f(scores[key] - best);
        weight += share;
#pragma unroll
        for (int i = 0; i < kDepth; ++i) sums[i] += share * v[key][i];
      }
    }

    DEVICE void rescale(float factor) {
      weight *= factor;
#pragma unroll
      for (int i = 0; i < kDepth; ++i) sums[i] *= factor;
    }
  };

  DEVICE void operator()() const {
    int tiles = ceil_div(group, kHeads);  // a tile is the heads of one block
    int kv_head = blockIdx.x / tiles, tile = blockIdx.x % tiles, index = blockIdx.y;
    int first_head = kv_head * group + tile * kHeads, last_head = (kv_head + 1) * group - 1;
    Piece piece = find_piece(index);
    if (index >= piece.span.first + piece.span.count) return;  // the grid's last pieces are spare
    int sequence = piece.sequence, begin = piece.begin, end = piece.end, length = lengths[sequence];
    if (index == piece.span.first && blockIdx.x == 0 && threadIdx.x == 0)
      spans[sequence] = piece.span;

    Head state[kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) start(state[h], sequence, min(first_head + h, last_head));

    int teams = kDecodeThreads / team_size, team = threadIdx.x / team_size;
    for (int base = begin; base < end; base += teams * kKeys) {
      // Past the end a team reads the last key again: later slots may hold NaN, and every lane
      // must reach the shuffles.
      Slice k[kKeys], v[kKeys];
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        int slot = slot_of(sequence, min(base + key * teams + team, end - 1));
        k[key] = slice(keys[slot] + kv_head * head_dim);
        v[key] = slice(values[slot] + kv_head * head_dim);
      }
      float scores[kHeads][kKeys] = {};
      multiply(state, k, scores);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
#pragma unroll
        for (int key = 0; key < kKeys; ++key) {
          int position = base + key * teams + team;
          int ahead = min(position + 1 - length, 0);
          float seen = score(scores[h][key], state[h].slope, min(first_head + h, last_head), ahead);
          scores[h][key] = position < end ? seen : -infinity();
        }
        state[h].absorb(scores[h], v);
      }
    }

#pragma unroll
    for (int h = 0; h < kHeads; ++h)
      if (first_head + h <= last_head) finish(state[h], result_of(index, first_head + h));
  }

  DEVICE int depth() const { return (threadIdx.x & (team_size - 1)) * kDepth; }

  DEVICE int slot_of(int sequence, int position) const {
    return block_tables[sequence][position / block_size] * block_size + position % block_size;
  }

  // A lane beyond the head's end rereads its last values, which are multiplied by zeros in the
  // query.
  DEVICE Slice slice(const Element* head) const {
    Slice part;
#pragma unroll
    for (int i = 0; i < kDepth; i += kWidth)
      part.packs[i / kWidth] = Pack<kWidth>::load(head + min(depth() + i, head_dim - kWidth));
    return part;
  }

  DEVICE void start(Head& state, int sequence, int head) const {
    const Element* query = q[sequence] + head * head_dim;
    state.slope = slopes ? slopes[head] : 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      state.query[i] = depth() + i < head_dim ? float(query[depth() + i]) : 0;
  }

  // Leaves each query's product with each key in every lane of the team.
  DEVICE void multiply(const Head (&state)[kHeads], const Slice (&k)[kKeys],
                       float (&products)[kHeads][kKeys]) const {
#pragma unroll
    for (int n = 0; n < kHeads * kKeys; ++n) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i)
        products[n / kKeys][n % kKeys] += state[n / kKeys].query[i] * k[n % kKeys][i];
    }
    for (int distance = team_size / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int n = 0; n < kHeads * kKeys; ++n)
        products[n / kKeys][n % kKeys] += shuffle_xor(products[n / kKeys][n % kKeys], distance);
    }
  }

  // Folds the teams' softmaxes into one.
  DEVICE void finish(Head& state, float* result) const {
    __shared__ float sums[kDecodeThreads * kDepth];
    float best = over_block(state.best, Max{});  // its barriers also end the last head's reads
    state.rescale(exp2f(state.best - best));
#pragma unroll
    for (int i = 0; i < kDepth; ++i) sums[threadIdx.x * kDepth + i] = state.sums[i];
    // The barriers of this reduction make `sums` visible to the whole block.
    float weight = over_block(depth() == 0 ? state.weight : 0, Sum{});
    for (int column = threadIdx.x; column < head_dim; column += kDecodeThreads) {
      float sum = 0;
      for (int i = column; i < kDecodeThreads * kDepth; i += team_size * kDepth) sum += sums[i];
      result[column] = sum;
    }
    if (threadIdx.x == 0) {
      result[head_dim] = best;
      result[head_dim + 1] = weight;
    }
  }
};

// A block takes one head of one sequence.
struct Merge : Decode {
  DEVICE void operator()() const {
    int sequence = blockIdx.x, head = blockIdx.y;
    Span span = spans[sequence];
    float best = -kLargestFloat;
    for (int i = threadIdx.x; i < span.count; i += blockDim.x)
      best = fmaxf(best, result_of(span.first + i, head)[head_dim]);
    best = over_block(best, Max{});
    for (int column = threadIdx.x; column < head_dim; column += blockDim.x) {
      float weight = 0, sum = 0;
#pragma unroll 8
      for (int i = 0; i < span.count; ++i) {
        const float* part = result_of(span.first + i, head);
        float factor = exp2f(part[head_dim] - best);
        weight += factor * part[head_dim + 1];
        sum += factor * part[column];
      }
      out[sequence][head * head_dim + column] = Element(sum / weight);
    }
  }
};

}  // namespace polyrail
