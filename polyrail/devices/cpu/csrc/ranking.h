// Log-softmax and top-k. One thread takes a whole row.
#pragma once

#include "matrix.h"
#include "scores.h"
#include "team.h"

namespace polyrail {

struct LogSoftmax {
  Matrix<float> logits;
  const float* temperatures;
  Matrix<float> out;

  void operator()(Team& team) const {
    int64_t size = out.columns;
    team.for_each(out.rows, [&](int64_t row) {
      const float *source = logits[row], temperature = temperatures[row];
      float* target = out[row];
      if (temperature != 1) {
        for (int64_t i = 0; i < size; i += kLanes)
          store(target + i, load(source + i, size - i) / temperature, size - i);
        source = target;
      }
      LogNormaliser log_prob(source, size);
      for (int64_t i = 0; i < size; i += kLanes)
        store(target + i, log_prob(load(source + i, size - i)), size - i);
    });
  }
};

struct TopK {
  Matrix<float> scores;
  Matrix<int32_t> ids;
  Matrix<float> values;

  void operator()(Team& team) const {
    team.for_each(scores.rows, [&](int64_t row) { rank(row, std::identity{}); });
  }

  void rank(int64_t row, auto value_of) const {
    select_best(scores[row], scores.columns, ids.columns, ids[row]);
    for (int64_t i = 0; i < ids.columns; ++i) values[row][i] = value_of(scores[row][ids[row][i]]);
  }
};

struct LogProbs {
  TopK top;
  const int32_t* tokens;
  float* chosen;

  void operator()(Team& team) const {
    const Matrix<float>& logits = top.scores;
    team.for_each(logits.rows, [&](int64_t row) {
      if (!team.in_range(tokens[row], logits.columns, "a token is outside the logits")) return;
      LogNormaliser log_prob(logits[row], logits.columns);
      chosen[row] = log_prob(logits[row][tokens[row]]);
      top.rank(row, log_prob);
    });
  }
};

}  // namespace polyrail
