// The Python module, compiled once for each instruction set.
//
// A kernel's function checks its arguments and returns a Call, which a Team runs, at once or as
// part of a recorded step. A Call borrows its tensors' memory.
#include "bind_collectives.h"
#include "boundary.h"
#include "builds.h"
#include "penalties.h"
#include "ranking.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"

namespace polyrail {
namespace {

Call embed(Tensor ids, Tensor table, Tensor out) {
  return with_type_of(table, [&]<class W>(W) -> Call {
    auto y = matrix("out", out);
    return Embed<W>{array<int32_t>("ids", ids, y.rows), matrix<W>("table", table, kAny, y.columns),
                    y};
  });
}

Call norm(Tensor x, MaybeTensor residual, Tensor weight, MaybeTensor bias, bool centred, float eps,
          Tensor out, Tensor total) {
  auto input = matrix("x", x);
  int64_t rows = input.rows, width = input.columns;
  return Norm{.x = input,
              .residual = residual ? matrix("residual", *residual, rows, width) : Matrix<float>{},
              .weight = array("weight", weight, width),
              .bias = bias ? array("bias", *bias, width) : nullptr,
              .centred = centred,
              .eps = eps,
              .out = matrix("out", out, rows, width),
              .total = matrix("total", total, rows, width)};
}

Call grouped_norm(Tensor x, MaybeTensor gate, bool gates_input, MaybeTensor weight,
                  int64_t group_size, float eps, Tensor out) {
  auto input = matrix("x", x);
  int64_t rows = input.rows, width = input.columns;
  require(group_size > 0 && width % group_size == 0, "x", "must hold whole groups");
  int64_t weight_size = weight && int64_t(weight->size()) == width ? width : group_size;
  return GroupedNorm{.x = input,
                     .gate = gate ? matrix("gate", *gate, rows, width) : Matrix<float>{},
                     .gates_input = gates_input,
                     .weight = optional_array("weight", weight, weight_size),
                     .weight_size = weight_size,
                     .group_size = group_size,
                     .eps = eps,
                     .out = matrix("out", out, rows, width)};
}

Call activation(Tensor x, const std::string& kind, bool gated, Tensor out) {
  auto y = matrix("out", out);
  return Activate{matrix("x", x, y.rows, gated ? 2 * y.columns : y.columns), activation_named(kind),
                  gated, y};
}

Call add(Tensor x, Tensor y, Tensor out) {
  auto sum = matrix("out", out);
  return Add{matrix("x", x, sum.rows, sum.columns), matrix("y", y, sum.rows, sum.columns), sum};
}

Call gate(Tensor x, Tensor by, bool takes_sigmoid, Tensor out) {
  auto input = matrix("x", x), factors = matrix("gate", by, input.rows);
  require(factors.columns == 1 || factors.columns == input.columns, "gate", "has the wrong width");
  return Gate{input, factors, takes_sigmoid, matrix("out", out, input.rows, input.columns)};
}

Call concat(Tensor x, Tensor y, Tensor out) {
  auto left = matrix("x", x), right = matrix("y", y, left.rows);
  return Concat{left, right, matrix("out", out, left.rows, left.columns + right.columns)};
}

Call route(const RoutingRule& rule, Tensor logits, MaybeTensor selection_bias,
           MaybeTensor expert_scales, Tensor shares, Tensor ids) {
  auto input = matrix("logits", logits), weights = matrix("shares", shares, input.rows);
  int64_t experts = input.columns, chosen = weights.columns, rank_by = rule.group_rank_by;
  require(chosen > 0 && chosen <= experts, "chosen", "must be from one to all of the experts");
  require(rule.chosen_groups > 0 && rule.groups > 0 && experts % rule.groups == 0, "groups",
          "must divide the experts");
  require(rule.chosen_groups >= rule.groups ||
              (rank_by > 0 && rank_by <= std::min<int64_t>(2, experts / rule.groups)),
          "a group", "must be ranked by one or two of its experts");
  return Route{rule,
               input,
               optional_array("selection_bias", selection_bias, experts),
               optional_array("expert_scales", expert_scales, experts),
               weights,
               matrix<int32_t>("ids", ids, input.rows, chosen)};
}

Call scale(Tensor x, MaybeTensor row_factors, float factor, float soft_cap, Tensor out) {
  auto input = matrix("x", x);
  return Scale{input, row_factors ? array("row_factors", *row_factors, input.rows) : nullptr,
               factor, soft_cap, matrix("out", out, input.rows, input.columns)};
}

Call rope_angles(Tensor positions, Tensor frequencies, MaybeTensor stretches, float amplitude,
                 Tensor out) {
  auto y = matrix("out", out, kAny, 2 * frequencies.size());
  return RopeAngles{array<int32_t>("positions", positions, y.rows),
                    array("frequencies", frequencies, y.columns / 2),
                    stretches ? array("stretches", *stretches, y.rows) : nullptr, amplitude, y};
}

Call rope(Tensor q, Tensor k, Tensor angles, int64_t head_dim, bool interleaved, Tensor q_out,
          Tensor k_out) {
  auto queries = matrix("q", q);
  int64_t rows = queries.rows;
  auto keys = matrix("k", k, rows), turns = matrix("angles", angles, rows);
  require(head_dim > 0 && queries.columns % head_dim == 0 && keys.columns % head_dim == 0,
          "q and k", "must hold whole heads");
  require(turns.columns <= head_dim, "angles", "is wider than a head");
  return Rope{queries,
              keys,
              turns,
              head_dim,
              interleaved,
              matrix("q_out", q_out, rows, queries.columns),
              matrix("k_out", k_out, rows, keys.columns)};
}

Call edit_logits(Tensor logits, Tensor places, Tensor edits, Tensor out) {
  auto input = matrix("logits", logits);
  auto where = matrix<int32_t>("places", places, kAny, 2);
  return EditLogits{input, where, matrix("edits", edits, where.rows, 3),
                    matrix("out", out, input.rows, input.columns)};
}

Call copy_counts(Tensor counts, Tensor copies) {
  return CopyCounts{matrix("counts", counts), matrix<int32_t>("copies", copies, kAny, 2)};
}

Call add_counts(Tensor counts, Tensor additions) {
  return AddCounts{matrix("counts", counts), matrix<int32_t>("additions", additions, kAny, 3)};
}

Call apply_penalties(Tensor logits, Tensor counts, Tensor settings, Tensor out) {
  auto input = matrix("logits", logits);
  return ApplyPenalties{input, matrix("counts", counts, kAny, input.columns),
                        matrix<double>("settings", settings, input.rows, 4),
                        matrix("out", out, input.rows, input.columns)};
}

Call sample(Tensor logits, Tensor settings, Tensor tokens) {
  auto input = matrix("logits", logits);
  return Sample{input, matrix("settings", settings, input.rows, 5),
                array<int32_t>("tokens", tokens, input.rows)};
}

Call log_softmax(Tensor logits, Tensor temperatures, Tensor out) {
  auto input = matrix("logits", logits);
  return LogSoftmax{input, array("temperatures", temperatures, input.rows),
                    matrix("out", out, input.rows, input.columns)};
}

TopK best_of(Tensor scores, Tensor top_ids, Tensor top_values) {
  auto input = matrix("scores", scores);
  auto ids = matrix<int32_t>("top_ids", top_ids, input.rows);
  require(ids.columns <= input.columns, "k", "is larger than the vocabulary");
  return {input, ids, matrix("top_values", top_values, input.rows, ids.columns)};
}

Call top_k(Tensor scores, Tensor top_ids, Tensor top_values) {
  return best_of(scores, top_ids, top_values);
}

Call log_probs(Tensor logits, Tensor tokens, Tensor chosen, Tensor top_ids, Tensor top_values) {
  TopK top = best_of(logits, top_ids, top_values);
  return LogProbs{top, array<int32_t>("tokens", tokens, top.scores.rows),
                  array("chosen", chosen, top.scores.rows)};
}

// A kernel returns only when all its work is done, so calls can simply follow one another.
Call chain(std::vector<Call> calls) {
  return [calls = std::move(calls)](Team& team) {
    for (const Call& call : calls) call(team);
  };
}

void define(nb::module_& module) {
  // Python need not free everything at exit: a daemon thread or a traceback may hold an engine.
  // The setting is per NB_DOMAIN, so it leaves other libraries' warnings on.
  nb::set_leak_warnings(false);
#if defined(__AMX_BF16__)
  obtain_amx();  // the importer may not have called `runnable_builds`
#endif
  nb::class_<Call>(module, "Call");
  nb::class_<Team>(module, "Team")
      .def(nb::init<int>())
      .def("run", &Team::run, nb::call_guard<nb::gil_scoped_release>());

  module.def("chain", chain);
  module.def("embed", embed).def("norm", norm).def("activation", activation);
  module.def("add", add).def("scale", scale);
  module.def("grouped_norm", grouped_norm).def("gate", gate).def("concat", concat);
  nb::class_<RoutingRule>(module, "RoutingRule")
      .def(nb::init<bool, bool, float, float, int64_t, int64_t, int64_t>());
  module.def("route", route);
  define_recurrent(module);
  define_products(module);
  define_attention(module);
  define_collectives(module);
  module.def("rope_angles", rope_angles).def("rope", rope);
  module.def("edit_logits", edit_logits).def("sample", sample);
  module.def("copy_counts", copy_counts).def("add_counts", add_counts);
  module.def("apply_penalties", apply_penalties);
  module.def("log_softmax", log_softmax).def("top_k", top_k).def("log_probs", log_probs);
}

}  // namespace
}  // namespace polyrail

// NB_MODULE pastes its argument, so the name is expanded one level up.
#define DEFINE_MODULE(name) \
  NB_MODULE(name, module) { polyrail::define(module); }
DEFINE_MODULE(POLYRAIL_MODULE)
