// Turns a router's logits into each token's experts and routing weights.
#pragma once

#include "matrix.h"
#include "scores.h"
#include "team.h"

namespace polyrail {

// As the fields of `ops.Router`.
struct RoutingRule {
  bool takes_sigmoid, renormalised;
  float min_sum, factor;
  int64_t groups, chosen_groups, group_rank_by;
};

struct Route {
  RoutingRule rule;
  Matrix<float> logits;
  const float *selection_bias, *expert_scales;  // null for none
  Matrix<float> shares;
  Matrix<int32_t> ids;

  void operator()(Team& team) const {
    team.share(logits.rows, [&](Worker& worker) {
      float* space = worker.scratch.reserve<float>(2 * (logits.columns + rule.groups));
      while (auto token = worker.next_task()) route(*token, space);
    });
  }

 private:
  void route(int64_t token, float* space) const {
    const int64_t experts = logits.columns, chosen = ids.columns;
    const float* row = logits[token];
    float *scores = space, *ranked = space + experts;
    LogNormaliser log_prob(row, experts);
    for (int64_t i = 0; i < experts; i += kLanes) {
      Vec logit = load(row + i, experts - i);
      Vec score = rule.takes_sigmoid ? sigmoid(logit) : exp(log_prob(logit));
      store(scores + i, score, experts - i);
      if (selection_bias) score += load(selection_bias + i, experts - i);
      store(ranked + i, score, experts - i);
    }
    bool is_grouped = rule.chosen_groups < rule.groups;
    if (is_grouped) close_worse_groups(ranked, ranked + experts);
    select_best(is_grouped || selection_bias ? ranked : row, experts, chosen, ids[token]);

    float sum = 0;
    for (int64_t rank = 0; rank < chosen; ++rank) {
      int32_t id = ids[token][rank];
      sum += shares[token][rank] = rule.takes_sigmoid ? scores[id] : std::exp(log_prob(row[id]));
    }
    for (int64_t rank = 0; rank < chosen; ++rank) {
      float& share = shares[token][rank];
      if (rule.renormalised) share /= std::max(sum, rule.min_sum);
      if (expert_scales) share *= expert_scales[ids[token][rank]];
      share *= rule.factor;
    }
  }

  void close_worse_groups(float* ranked, float* group_scores) const {
    const int64_t size = logits.columns / rule.groups;
    for (int64_t group = 0; group < rule.groups; ++group) {
      const float* members = ranked + group * size;
      int32_t best[2];
      select_best(members, size, rule.group_rank_by, best);
      group_scores[group] = members[best[0]] + (rule.group_rank_by > 1 ? members[best[1]] : 0);
    }
    int32_t* order = reinterpret_cast<int32_t*>(group_scores + rule.groups);
    select_best(group_scores, rule.groups, rule.groups, order);
    for (int64_t rank = rule.chosen_groups; rank < rule.groups; ++rank)
      std::fill_n(ranked + order[rank] * size, size, -kInfinity);
  }
};

}  // namespace polyrail
