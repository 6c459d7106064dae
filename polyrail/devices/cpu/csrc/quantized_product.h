// How a tile multiplies by quantised weights, straight from their codes.
//
// A step's products add up exactly, as integers. Each output then takes its steps' scaled totals in
// order, so it does not depend on the tile's shape, on the rows beside it, or on the thread.
#pragma once

#include "rounding.h"

namespace polyrail {

// The running sums of some rows and panels. They and a step's integer sums all stay in registers.
template <int Bits, int Rows>
struct CodeTile {
  using P = CodeProduct<Bits>;
  static constexpr int kPanels = (2 * Rows + 1) * kStripPanels < kRegisters ? kStripPanels : 2;

  Vec sums[Rows][kPanels], totals[Rows][kPanels];

  template <class Run>
  [[gnu::always_inline]] static void for_each_sum(Run run) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 8
      for (int panel = 0; panel < kPanels; ++panel) run(row, panel);
  }

  // Sets `totals` to one step's sums of `(code - middle code) * input code`. Each code takes
  // `StoredBits` bits of `codes`.
  template <int StoredBits>
  [[gnu::always_inline]] void multiply(const RoundedStep* inputs, const uint8_t* codes,
                                       int64_t stream) {
    if constexpr (kBoundsInputs && Bits == 8) return multiply_bounded(inputs, codes, stream);
    Words dots[Rows][kPanels];
    for_each_sum([&](int row, int panel) { dots[row][panel] = Words{} + inputs[row].starts[0]; });
#pragma GCC unroll 8
    for (int k = 0; k < kStepInputs; k += 4) {
      Words weights[kPanels];
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) {
        auto bytes = load_bits<Words>(codes + panel * stream + k * StoredBits / 32 * sizeof(Words));
        weights[panel] = P::weights(StoredBits == 8 ? bytes : bytes >> (k & 4) & 0x0f0f0f0f);
      }
      for_each_sum([&](int row, int panel) {
        Words four = Words{} + load_bits<uint32_t>(inputs[row].codes + k);
        dots[row][panel] = P::add(dots[row][panel], four, weights[panel]);
      });
    }
    for_each_sum([&](int row, int panel) { totals[row][panel] = P::total(dots[row][panel]); });
  }

  [[gnu::always_inline]] void multiply_bounded(const RoundedStep* inputs, const uint8_t* codes,
                                               int64_t stream) {
    Words dots[Rows][kPanels] = {};
#pragma GCC unroll 4
    for (int k = 0; k < kStepInputs; k += 8, codes += 2 * sizeof(Words))
      for_each_sum([&](int row, int panel) {
        auto four = [&](int at) { return Words{} + load_bits<uint32_t>(inputs[row].codes + at); };
        auto weights = [&](int i) {
          return load_bits<Words>(codes + panel * stream + i * sizeof(Words));
        };
        dots[row][panel] = P::add_two(dots[row][panel], Words{} + inputs[row].starts[k / 8],
                                      {four(k), four(k + 4)}, {weights(0), weights(1)});
      });
    for_each_sum([&](int row, int panel) { totals[row][panel] = P::total(dots[row][panel]); });
  }

  // Corrects the totals to subtract each column's zero point instead of the middle code. They stay
  // exact.
  [[gnu::always_inline]] void move_to(const uint8_t* zeros, const RoundedStep* inputs) {
    for_each_sum([&](int row, int panel) {
      Vec shift = float(1 << (Bits - 1)) - load(zeros + panel * kLanes);
      totals[row][panel] = fma(shift, splat(inputs[row].sum), totals[row][panel]);
    });
  }

  template <class ScaleAt>
  [[gnu::always_inline]] void add_totals(ScaleAt scale_at) {
    for_each_sum([&](int row, int panel) {
      sums[row][panel] = fma(totals[row][panel], scale_at(row, panel), sums[row][panel]);
    });
  }
};

// Holds a block of rows, rounded, as [tile][term][step][row of the tile].
class QuantizedMultiplier : public VectorTiles {
 public:
  using Layout = QuantizedLayout;
  using Stored = uint8_t;

  // The terms of a split input are added chunk by chunk, so its chunks must not depend on tuning.
  static int64_t chunk_bytes(const Layout& layout, int64_t wanted) {
    return layout.input_terms == 1 ? wanted : kSplitInputChunkBytes;
  }
  static int64_t memory_bytes(const Layout& layout, int64_t rows) {
    return unpacked_bytes(layout) +
           rows * layout.input_terms * layout.steps() * sizeof(RoundedStep);
  }

  QuantizedMultiplier(const Layout& layout, void* memory)
      : layout_(layout),
        unpacked_(static_cast<StepCodes*>(memory)),
        inputs_(reinterpret_cast<RoundedStep*>(static_cast<uint8_t*>(memory) +
                                               unpacked_bytes(layout))) {}

  template <class RowAt>
  void load_tile(const uint8_t* packed, int64_t first_row, int64_t rows, RowAt row_at) const {
    for (int64_t row = 0; row < rows; ++row)
      load_row(packed, row_at(first_row + row), tile_inputs(first_row) + row, rows);
  }

  void multiply(const uint8_t* packed, const Pass& pass) {
    if (pass.first_row == 0) is_unpacked_ = false;
    const bool unpacks = layout_.bits == 4 && pass.blocking.unpacks && !pass.alone;
    if (unpacks) unpack(packed, pass);
    for (int term = 0; term < layout_.input_terms; ++term)
      with_constant<kTileRows>(pass.rows, [&](auto rows) {
        if (unpacks) return add_steps<4, 8, rows>(packed, pass, term);
        layout_.bits == 4 ? add_steps<4, 4, rows>(packed, pass, term)
                          : add_steps<8, 8, rows>(packed, pass, term);
      });
  }

 protected:
  static constexpr int64_t kScalesLead = 1024, kSplitInputChunkBytes = 128 << 10;

  static constexpr int kStepVectors = kStepInputs / 4;
  using StepCodes = Words[kStepVectors];  // of one panel, with a byte for each code

  static int64_t unpacked_bytes(const Layout& layout) {
    return layout.bits == 4 ? kStripPanels * layout.steps() * sizeof(StepCodes) : 0;
  }

  const uint8_t* codes_of(const uint8_t* packed, const Pass& pass, int panel) const {
    return packed + layout_.codes_offset({pass.strip, panel * kLanes}) +
           pass.first_step * layout_.step_bytes();
  }

  // Unpacks a chunk of 4-bit codes once, for all the tiles of a block.
  void unpack(const uint8_t* packed, const Pass& pass) {
    if (std::exchange(is_unpacked_, true)) return;
    Words* target = *unpacked_;
    for (int panel = 0; panel < kStripPanels; ++panel) {
      const uint8_t* codes = codes_of(packed, pass, panel);
      for (int64_t vector = 0; vector < pass.steps * kStepVectors / 2; ++vector) {
        auto bytes = load_bits<Words>(codes + vector * sizeof(Words));
        *target++ = bytes & 0x0f0f0f0f;
        *target++ = bytes >> 4 & 0x0f0f0f0f;
      }
    }
  }

  RoundedStep* tile_inputs(int64_t first_row) const {
    return inputs_ + first_row * layout_.input_terms * layout_.steps();
  }

  void load_row(const uint8_t* packed, const float* row, RoundedStep* target,
                int64_t stride) const {
    const int64_t steps = layout_.steps(), width = layout_.in_features;
    if (layout_.input_terms == 1 && !layout_.reordered && width % kStepInputs == 0)
      return Rounder::round(layout_.bits, row, steps, target, stride);
    constexpr int64_t kPieceSteps = kLanes, kPieceInputs = kPieceSteps * kStepInputs;
    for (int64_t first = 0; first < width; first += kPieceInputs, target += kPieceSteps * stride) {
      float piece[kPieceInputs] = {};
      int64_t count = std::min(kPieceInputs, width - first), some = ceil_div(count, kStepInputs);
      for (int64_t k = 0; k < count; ++k) piece[k] = row[layout_.input_of(packed, first + k)];
      for (int term = 0; term < layout_.input_terms; ++term) {
        if (term > 0) Rounder::subtract(piece, some, target + (term - 1) * steps * stride, stride);
        Rounder::round(layout_.bits, piece, some, target + term * steps * stride, stride);
      }
    }
  }

  template <int Bits, int StoredBits, int Rows>
  [[gnu::noinline]] void add_steps(const uint8_t* packed, const Pass& pass, int term) const {
    using Tile = CodeTile<Bits, Rows>;
    const Layout& layout = layout_;
    const int64_t stream = layout.stream_size(), pace = pass.pace;
    const Prefetch hint = pass.blocking.prefetch;
    const bool is_first = pass.first_step == 0 && term == 0;
    const RoundedStep* first_inputs =
        tile_inputs(pass.first_row) + (term * layout.steps() + pass.first_step) * Rows;

    for (int column = 0; column < kStripColumns; column += Tile::kPanels * kLanes) {
      const uint8_t* codes = codes_of(packed, pass, column / kLanes);
      const uint8_t* ahead = codes + pass.lead;
      if constexpr (StoredBits > Bits)
        codes = reinterpret_cast<const uint8_t*>(unpacked_ + column / kLanes * pass.steps);
      GroupCursor group(layout, packed, {pass.strip, column}, pass.first_step);
      Vec scale[Tile::kPanels];
      auto sum_at = [&](int row, int panel) {
        return pass.sums + row * kStripColumns + column + panel * kLanes;
      };
      Tile tile;
      Tile::for_each_sum([&](int row, int panel) {
        tile.sums[row][panel] = is_first ? Vec{} : load(sum_at(row, panel));
      });
      const RoundedStep* inputs = first_inputs;
      for (int64_t step = 0; step < pass.steps; ++step, inputs += Rows, ahead += pace) {
        for (int64_t line = 0; line < pace; line += kCacheLine)
          prefetch<Tile::kPanels>(hint, ahead + line, stream);
        tile.template multiply<StoredBits>(
            inputs, codes, StoredBits > Bits ? pass.steps * sizeof(StepCodes) : stream);
        codes += kLanes * kStepInputs * StoredBits / 8;
        if (!layout.symmetric) tile.move_to(group.zeros, inputs);
        prefetch<ceil_div(2 * Tile::kPanels * kLanes, kCacheLine)>(hint, group.scales + kScalesLead,
                                                                   kCacheLine);
        layout.load_scales(group.scales, scale);
        tile.add_totals([&](int row, int panel) { return scale[panel] * inputs[row].scale; });
        group.next_step();
      }
      Tile::for_each_sum(
          [&](int row, int panel) { store(sum_at(row, panel), tile.sums[row][panel]); });
    }
  }

  const Layout layout_;
  StepCodes* const unpacked_;
  RoundedStep* const inputs_;
  bool is_unpacked_ = false;
};

}  // namespace polyrail
