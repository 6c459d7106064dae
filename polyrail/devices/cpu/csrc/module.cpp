// The Python module, compiled once for each instruction set.
//
// A kernel's function checks its arguments and returns a Call, which a Team runs, at once or as
// part of a recorded step. A Call borrows its tensors' memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "bind_compact.h"
#include "bind_products.h"
#include "boundary.h"
#include "builds.h"
#include "collectives_bind.h"
#include "penalties.h"
#include "ranking.h"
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

Call activation(Tensor x, const std::string& kind, bool gated, Tensor out) {
  auto y = matrix("out", out);
  return Activate{matrix("x", x, y.rows, gated ? 2 * y.columns : y.columns), activation_named(kind),
                  gated, y};
}

Call add(Tensor x, Tensor y, Tensor out) {
  auto sum = matrix("out", out);
  return Add{matrix("x", x, sum.rows, sum.columns), matrix("y", y, sum.rows, sum.columns), sum};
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

template <class W>
KvLayout<W> kv_layout(int64_t kv_heads, int64_t head_dim, int64_t block_size) {
  require(std::min({kv_heads, head_dim, block_size}) > 0, "the cache's sizes", "must be positive");
  return {kv_heads, head_dim, block_size};
}

// Calls `run` with a value of the type that the cache holds. Int8 codes are multiplied in the
// model's dtype, and `bfloat16` says whether that dtype is bfloat16.
template <class Run>
Call with_cache_type(const Tensor& cache, bool bfloat16, Run run) {
  if (!holds<Int8<float>>(cache)) return with_type_of(cache, run);
  return bfloat16 ? run(Int8<Product<BFloat16>::Input>{}) : run(Int8<float>{});
}

int64_t block_values(int64_t kv_heads, int64_t head_dim, int64_t block_size, bool int8) {
  if (int8) return kv_layout<Int8<float>>(kv_heads, head_dim, block_size).block_values();
  return kv_layout<float>(kv_heads, head_dim, block_size).block_values();
}

Call write_kv(Tensor cache, int64_t kv_heads, int64_t head_dim, int64_t block_size, bool bfloat16,
              Tensor k, Tensor v, Tensor slots) {
  return with_cache_type(cache, bfloat16, [&]<class W>(W) -> Call {
    auto layout = kv_layout<W>(kv_heads, head_dim, block_size);
    auto keys = matrix("k", k, kAny, kv_heads * head_dim);
    return WriteKv<W>{layout, matrix<W>("cache", cache, kAny, layout.block_values()), keys,
                      matrix("v", v, keys.rows, keys.columns),
                      array<int32_t>("slots", slots, keys.rows)};
  });
}

Call assign_blocks(Tensor lengths, int64_t block_size, Tensor block_tables, Tensor slots) {
  require(block_size > 0, "block_size", "must be positive");
  auto tables = matrix<int32_t>("block_tables", block_tables);
  int64_t keys = slots.size();
  return AssignBlocks{array<int32_t>("lengths", lengths, tables.rows), block_size, keys, tables,
                      array<int32_t>("slots", slots, keys)};
}

Call copy_blocks(Tensor cache, Tensor sources, Tensor targets) {
  return with_cache_type(cache, false, [&]<class W>(W) -> Call {
    int64_t count = sources.size();
    return CopyBlocks<W>{matrix<W>("cache", cache), array<int32_t>("sources", sources, count),
                         array<int32_t>("targets", targets, count), count};
  });
}

Call attention(Tensor cache, int64_t kv_heads, int64_t head_dim, int64_t block_size, bool bfloat16,
               const AttentionVariant& variant, Tensor q, Tensor query_starts, Tensor lengths,
               Tensor block_tables, MaybeTensor prefixes, MaybeTensor relative_bias, Tensor out) {
  return with_cache_type(cache, bfloat16, [&]<class W>(W) -> Call {
    auto layout = kv_layout<W>(kv_heads, head_dim, block_size);
    auto queries = matrix("q", q);
    auto tables = matrix<int32_t>("block_tables", block_tables);
    require(queries.columns % (kv_heads * head_dim) == 0, "q", "must hold whole groups of heads");
    int64_t heads = queries.columns / head_dim;
    require(variant.slopes.empty() || std::ssize(variant.slopes) == heads, "slopes",
            "must have one value a head");
    auto bias =
        relative_bias ? matrix("relative_bias", *relative_bias, kAny, heads) : Matrix<float>{};
    require(!bias || bias.rows % 2 == 1, "relative_bias", "must reach equally far both ways");
    return Attention<W>{
        .layout = layout,
        .variant = variant,
        .q = queries,
        .cache = matrix<W>("cache", cache, kAny, layout.block_values()),
        .query_starts = array<int32_t>("query_starts", query_starts, tables.rows + 1),
        .lengths = array<int32_t>("lengths", lengths, tables.rows),
        .block_tables = tables,
        .prefixes = prefixes ? array<int32_t>("prefixes", *prefixes, tables.rows) : nullptr,
        .relative_bias = bias,
        .out = matrix("out", out, queries.rows, queries.columns)};
  });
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

// Every kernel ends with a barrier, so calls can simply follow one another.
Call chain(std::vector<Call> calls) {
  return [calls = std::move(calls)](Worker& worker) {
    for (const Call& call : calls) call(worker);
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
  nb::class_<AttentionVariant>(module, "AttentionVariant")
      .def(nb::init<float, bool, int64_t, float, std::vector<float>>());

  module.def("runnable_builds", runnable_builds).def("chain", chain);
  module.def("embed", embed).def("norm", norm).def("activation", activation);
  module.def("add", add).def("scale", scale);
  define_products(module);
  define_compact(module);
  define_collectives(module);
  module.def("rope_angles", rope_angles).def("rope", rope);
  module.def("block_values", block_values).def("write_kv", write_kv);
  module.def("assign_blocks", assign_blocks)
      .def("copy_blocks", copy_blocks)
      .def("attention", attention);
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
