// A mixture of experts: runs each chosen expert on all its tokens at once, then adds up.
//
// A choice is one token's use of one expert, and is numbered `token * chosen + rank`. Each choice
// has its own intermediate rows, and a token sums its choices in order of rank. So a token's result
// does not depend on how the other tokens are routed.
#pragma once

#include <numeric>
#include <vector>

#include "linear.h"

namespace polyrail {

template <class Up, class Down = Up>
struct Experts {
  // Each row is one expert's weight, packed as a linear layer's.
  template <class Multiplier>
  struct Projection {
    typename Multiplier::Layout layout;
    Matrix<typename Multiplier::Stored> packed;
    Matrix<float> biases;  // absent for none
    Activation activation;
  };

  Tuning tuning;
  Matrix<float> x;
  int64_t chosen;
  const float* shares;
  const int32_t* ids;
  Projection<Up> up;
  Projection<Down> down;
  Matrix<float> out;

  void operator()(Team& team) const {
    for (int64_t choice = 0; choice < x.rows * chosen; ++choice)
      if (!team.in_range(ids[choice], up.packed.rows, "an id is outside the experts")) return;
    Choices choices = share_choices(team);
    Groups groups = group(ids);
    project(team, up, groups, [&](int64_t choice) { return x[choice / chosen]; }, choices.inner);
    project(
        team, down, groups, [&](int64_t choice) { return choices.inner[choice]; }, choices.results);
    team.for_each_row(x.rows, [&](int64_t token) { add_up(token, choices); });
  }

 private:
  struct Choices {
    Matrix<float> inner, results;
  };

  // A run of `Groups::choices` that one expert takes together.
  struct Block {
    int64_t expert, first, rows;

    // The 1 is the cost of loading the weights.
    int64_t cost() const { return 1 + ceil_div(rows, kTileRows); }
  };

  struct Groups {
    std::vector<int32_t> choices;  // in the order of their experts
    std::vector<Block> blocks;
    Block largest = {};
  };

  struct Task {
    int64_t block, first_strip, end_strip;
  };

  Choices share_choices(Team& team) const {
    constexpr int64_t kLineValues = kCacheLine / sizeof(float);
    int64_t count = x.rows * chosen, inner = down.layout.in_features, width = x.columns;
    int64_t stride = round_up(inner, kLineValues) + round_up(width, kLineValues);
    float* rows = team.scratch.reserve<float>(count * stride);
    return {.inner = {rows, count, inner, stride},
            .results = {rows + round_up(inner, kLineValues), count, width, stride}};
  }

  // A counting sort.
  Groups group(const int32_t* experts) const {
    Groups groups;
    groups.choices.resize(x.rows * chosen);
    std::vector<int64_t> counts(up.packed.rows), next(up.packed.rows);
    for (int64_t choice = 0; choice < std::ssize(groups.choices); ++choice)
      ++counts[experts[choice]];
    std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
    for (int64_t expert = 0; expert < up.packed.rows; ++expert)
      for (int64_t done = 0, rows; done < counts[expert]; done += rows) {
        rows = std::min(tuning.block_rows(counts[expert]), counts[expert] - done);
        groups.blocks.push_back({expert, next[expert] + done, rows});
        if (rows > groups.largest.rows) groups.largest = groups.blocks.back();
      }
    for (int64_t choice = 0; choice < std::ssize(groups.choices); ++choice)
      groups.choices[next[experts[choice]]++] = choice;
    return groups;
  }

  // Every worker starts with the same number of tasks, so tasks should cost about the same. A task
  // of a small block therefore covers more strips.
  static std::vector<Task> cut_tasks(const Groups& groups, int64_t strips) {
    std::vector<Task> tasks;
    for (int64_t block = 0; block < std::ssize(groups.blocks); ++block) {
      int64_t run = groups.largest.cost() / groups.blocks[block].cost();
      for (int64_t strip = 0; strip < strips; strip += run)
        tasks.push_back({block, strip, std::min(strips, strip + run)});
    }
    return tasks;
  }

  template <class Multiplier, class InputOf>
  void project(Team& team, const Projection<Multiplier>& by, const Groups& groups, InputOf input_of,
               Matrix<float> outputs) const {
    std::vector<Task> tasks = cut_tasks(groups, by.layout.strips());
    team.share(tasks.size(), [&](Worker& worker) {
      BlockProduct<Multiplier> product(by.layout, by.activation, tuning, groups.largest.rows,
                                       worker.scratch);
      while (auto number = worker.next_task()) {
        const Task& task = tasks[*number];
        const Block& block = groups.blocks[task.block];
        const int32_t* choices = groups.choices.data() + block.first;
        const auto* packed = by.packed[block.expert];
        const float* bias = by.biases ? by.biases[block.expert] : nullptr;
        product.load_block(packed, task.block, block.rows,
                           [&](int64_t i) { return input_of(choices[i]); });
        for (int64_t strip = task.first_strip; strip < task.end_strip; ++strip)
          product.multiply(packed, bias, strip, [&](int64_t i) { return outputs[choices[i]]; });
      }
    });
  }

  void add_up(int64_t token, const Choices& choices) const {
    int64_t width = out.columns;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = {};
      for (int64_t choice = token * chosen; choice < (token + 1) * chosen; ++choice)
        sum = fma(load(choices.results[choice] + i, width - i), splat(shares[choice]), sum);
      store(out[token] + i, sum, width - i);
    }
  }
};

}  // namespace polyrail
