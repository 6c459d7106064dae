// Repetition, presence and frequency penalties, from a table of token counts for each sequence.
//
// An entry is twice the token's count in the output, plus 1 if the token is in the prompt.
#pragma once

#include <algorithm>

#include "matrix.h"
#include "simd.h"
#include "team.h"

namespace polyrail {

constexpr const char* kBadSlot = "a slot is outside the token counts";

struct CopyCounts {
  Matrix<float> counts;
  Matrix<int32_t> copies;

  void operator()(Team& team) const {
    team.for_each(copies.rows, [&](int64_t i) {
      int32_t source = copies[i][0], target = copies[i][1];
      if (!team.in_range(target, counts.rows, kBadSlot)) return;
      if (source < 0)
        std::fill_n(counts[target], counts.columns, 0.0f);
      else if (team.in_range(source, counts.rows, kBadSlot))
        std::copy_n(counts[source], counts.columns, counts[target]);
    });
  }
};

struct AddCounts {
  Matrix<float> counts;
  Matrix<int32_t> additions;

  void operator()(Team& team) const {
    // One thread makes all the additions, since two of them may name the same entry.
    for (int64_t i = 0; i < additions.rows; ++i) {
      int32_t slot = additions[i][0], token = additions[i][1];
      if (team.in_range(slot, counts.rows, kBadSlot) &&
          team.in_range(token, counts.columns, "a token is outside the vocabulary"))
        counts[slot][token] += additions[i][2];
    }
  }
};

struct ApplyPenalties {
  Matrix<float> logits, counts;
  Matrix<double> settings;
  Matrix<float> out;

  void operator()(Team& team) const {
    team.for_each(out.rows, [&](int64_t row) {
      int64_t slot = settings[row][0];
      double repetition = settings[row][1], presence = settings[row][2];
      double frequency = settings[row][3];
      if (!team.in_range(slot, counts.rows, kBadSlot)) return;
      if (repetition == 1)
        std::copy_n(logits[row], out.columns, out[row]);
      else
        scale_seen_tokens(logits[row], counts[slot], repetition, out[row]);
      if (presence != 0 || frequency != 0)
        lower_output_tokens(counts[slot], presence, frequency, out[row]);
    });
  }

 private:
  void scale_seen_tokens(const float* row, const float* entries, float repetition,
                         float* target) const {
    for (int64_t i = 0; i < out.columns; i += kLanes) {
      int64_t left = out.columns - i;
      Vec score = load(row + i, left);
      Vec repeated = score < 0 ? score * repetition : score / repetition;
      store(target + i, load(entries + i, left) > 0 ? repeated : score, left);
    }
  }

  void lower_output_tokens(const float* entries, double presence, double frequency,
                           float* target) const {
    for (int64_t i = 0; i < out.columns; i += kLanes) {
      if (!lanes_above(load(entries + i, out.columns - i), 1)) continue;
      for (int64_t token = i; token < std::min(i + kLanes, out.columns); ++token)
        if (int64_t count = entries[token] / 2)
          target[token] -= float(presence + frequency * count);
    }
  }
};

}  // namespace polyrail
