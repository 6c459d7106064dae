// Matmul for a few tokens, and row lookup, with quantised weights in the layout of
// packed_layout.py.
#pragma once

#include "activation.h"
#include "matrix.h"
#include "reduce.h"

namespace polyrail {

// In the order of `ELEMENTS`.
enum class ScaleType : int { kHalf, kBFloat16, kFloat };

// Where a code lies among the four words of its piece, or of its row.
struct CodePlace {
  int word, bit;

  DEVICE CodePlace(int column, int bits) {
    int in_piece = 128 / bits, pair = column % in_piece / 2;
    word = column / in_piece * 4 + pair % 4;
    bit = pair / 4 * bits + column % 2 * 16;
  }
};

struct QuantizedWeight {
  Matrix<uint32_t> words;
  Matrix<char> scales;
  Matrix<uint8_t> zeros;
  ScaleType scale_type;
  int bits, group_size;

  // Loads a scale's raw bits. `scale` converts them later, because converting at once would stall
  // on the load.
  DEVICE uint32_t scale_bits(int row, int group) const {
    int64_t at = row * scales.stride + group;
    return scale_type == ScaleType::kFloat ? reinterpret_cast<const uint32_t*>(scales.data)[at]
                                           : reinterpret_cast<const uint16_t*>(scales.data)[at];
  }

  DEVICE float scale(uint32_t stored) const {
    if (scale_type == ScaleType::kHalf) return from_half_bits(stored);
    return __uint_as_float(scale_type == ScaleType::kFloat ? stored : stored << 16);
  }

  DEVICE uint32_t zero(int row, int group) const {
    return zeros.data ? zeros[row][group] : 1 << (bits - 1);
  }
};

constexpr int kProductThreads = 128;

// A warp takes a few rows of weights, and its lanes read consecutive 16-byte pieces of them. So a
// weight is read once for `kTokens` tokens, and an input once for `kRows` rows.
template <int kBits, int kTokens>
struct QuantizedProduct {
  static constexpr int kRows = 4, kInStretch = 128 / kBits;

  struct alignas(16) Words {
    uint32_t values[4];
  };

  // What a lane reads of one row at a time. It lies within a group.
  struct Stretch {
    Words words;
    uint32_t scale, zero;
  };

  QuantizedWeight weight;
  // The rows of `x` are padded to whole runs of codes, and aligned for vector loads.
  Elements x, out;
  const Element* bias;
  bool activated;
  Function function;
  // The exponent of a float whose lowest bit is worth 1. It is an argument because NVIDIA fuses an
  // AND and an OR into one instruction only if at most one operand is a constant.
  uint32_t exponent_of_unit;

  // In a gated layer each output takes two rows: its gate row and then its up row.
  DEVICE int rows_an_output() const { return weight.words.rows / out.columns; }

  DEVICE void operator()() const {
    int lane = threadIdx.x % kLanes, stretches = x.columns / kInStretch;
    int first = (blockIdx.x * blockDim.x + threadIdx.x) / kLanes * kRows;
    int rows[kRows];
    Stretch next[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = row_at(first + r);
    fetch(next, rows, min(lane, stretches - 1));

    float sums[kTokens][kRows] = {};
#pragma unroll 1
    for (int at = lane; at < stretches; at += kLanes) {
      Stretch now[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) now[r] = next[r];
      // It arrives during the sums. Skipping the last fetch would cost registers, and spill.
      fetch(next, rows, min(at + kLanes, stretches - 1));
      accumulate(sums, now, at * kInStretch);
    }

    float mine = 0;
#pragma unroll
    for (int i = 0; i < kTokens * kRows; ++i) {
      float total = over_warp(sums[i / kRows][i % kRows], Sum{});
      if (i == lane) mine = total;
    }
    finish(mine, lane / kRows, first + lane % kRows);
  }

  // Spare places repeat the last row, and store nothing.
  DEVICE int row_at(int place) const {
    place = min(place, weight.words.rows - 1);
    return rows_an_output() == 2 ? place / 2 + place % 2 * out.columns : place;
  }

  DEVICE void fetch(Stretch (&into)[kRows], const int (&rows)[kRows], int at) const {
    int group = at * kInStretch / weight.group_size;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      into[r] = {reinterpret_cast<const Words*>(weight.words[rows[r]])[at],
                 weight.scale_bits(rows[r], group), weight.zero(rows[r], group)};
  }

  DEVICE void accumulate(float (&sums)[kTokens][kRows], const Stretch (&stretches)[kRows],
                         int column) const {
    float unscaled[kTokens][kRows] = {};
#pragma unroll
    for (int start = 0; start < kInStretch; start += kVector) {
      Pack<kVector> inputs[kTokens];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        int token = min(int(blockIdx.y) * kTokens + t, x.rows - 1);
        inputs[t] = Pack<kVector>::load(x[token] + column + start);
      }
#pragma unroll
      for (int i = 0; i < kVector; ++i)
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          float code = centred(stretches[r], start + i);
#pragma unroll
          for (int t = 0; t < kTokens; ++t) unscaled[t][r] += code * inputs[t][i];
        }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float scale = weight.scale(stretches[r].scale);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) sums[t][r] += unscaled[t][r] * scale;
    }
  }

  // Converting integers would be the slowest step. Instead a code stays where it is in its half
  // of the word, under the exponent that makes its lowest bit worth 1.
  DEVICE float centred(const Stretch& stretch, int i) const {
    CodePlace place(i, kBits);
    int shift = place.bit % 16;
    uint32_t half = stretch.words.values[place.word] >> (place.bit - shift);
    uint32_t exponent = (exponent_of_unit - shift) << 23, mask = ((1 << kBits) - 1) << shift;
    return __uint_as_float((half & mask) | exponent) -
           __uint_as_float(stretch.zero << shift | exponent);
  }

  DEVICE void finish(float value, int t, int place) const {
    if (bias) value += bias[row_at(place)];
    float partner = shuffle_xor(value, 1);
    int token = blockIdx.y * kTokens + t, step = rows_an_output();
    if (t >= kTokens || token >= out.rows || place >= weight.words.rows || place % step) return;
    if (activated) value = apply(function, value);
    out[token][place / step] = Element(step == 2 ? value * partner : value);
  }
};

// This limits the registers. Otherwise the compiler unpacks far ahead, and too few warps fit to
// keep the memory busy.
template <int kBits>
constexpr int kResident<QuantizedProduct<kBits, 1>> = 2;

// A thread takes one weight.
struct QuantizedLookup {
  QuantizedWeight weight;
  const int *ids, *order;
  Elements out;

  DEVICE void operator()() const {
    int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= out.columns) return;
    int row = ids[blockIdx.x], group = column / weight.group_size;
    CodePlace place(column, weight.bits);
    int code = weight.words[row][place.word] >> place.bit & ((1 << weight.bits) - 1);
    float scale = weight.scale(weight.scale_bits(row, group));
    out[blockIdx.x][order ? order[column] : column] =
        Element((code - int(weight.zero(row, group))) * scale);
  }
};

}  // namespace polyrail
