// The Python bindings for attention and the KV cache.
#include "attention.h"
#include "boundary.h"

namespace polyrail {
namespace {

template <class W>
KvLayout<W> kv_layout(int64_t kv_heads, int64_t head_dim, int64_t block_size, int64_t latent_dim) {
  require(std::min({kv_heads, head_dim, block_size}) > 0, "the cache's sizes", "must be positive");
  require(latent_dim >= 0 && latent_dim <= head_dim, "a latent", "must lie within a key");
  return {kv_heads, head_dim, block_size, latent_dim};
}

// Calls `run` with a value of the type that the cache holds. Int8 codes are multiplied in the
// model's dtype, and `bfloat16` says whether that dtype is bfloat16.
template <class Run>
Call with_cache_type(const Tensor& cache, bool bfloat16, Run run) {
  if (!holds<Int8<float>>(cache)) return with_type_of(cache, run);
  return bfloat16 ? run(Int8<Product<BFloat16>::Input>{}) : run(Int8<float>{});
}

int64_t block_values(int64_t kv_heads, int64_t head_dim, int64_t block_size, int64_t latent_dim,
                     bool int8) {
  if (int8)
    return kv_layout<Int8<float>>(kv_heads, head_dim, block_size, latent_dim).block_values();
  return kv_layout<float>(kv_heads, head_dim, block_size, latent_dim).block_values();
}

Call write_kv(Tensor cache, int64_t kv_heads, int64_t head_dim, int64_t block_size,
              int64_t latent_dim, bool bfloat16, Tensor k, Tensor v, Tensor slots) {
  return with_cache_type(cache, bfloat16, [&]<class W>(W) -> Call {
    auto layout = kv_layout<W>(kv_heads, head_dim, block_size, latent_dim);
    auto keys = matrix("k", k, kAny, kv_heads * head_dim);
    return WriteKv<W>{layout, matrix<W>("cache", cache, kAny, layout.block_values()), keys,
                      latent_dim ? keys : matrix("v", v, keys.rows, keys.columns),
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

Call attention(Tensor cache, int64_t kv_heads, int64_t head_dim, int64_t block_size,
               int64_t latent_dim, bool bfloat16, const AttentionVariant& variant, Tensor q,
               Tensor query_starts, Tensor lengths, Tensor block_tables, MaybeTensor prefixes,
               MaybeTensor relative_bias, MaybeTensor sinks, Tensor out) {
  return with_cache_type(cache, bfloat16, [&]<class W>(W) -> Call {
    auto layout = kv_layout<W>(kv_heads, head_dim, block_size, latent_dim);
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
        .sinks = optional_array("sinks", sinks, heads),
        .out = matrix("out", out, queries.rows, heads * layout.value_dim())};
  });
}

}  // namespace

void define_attention(nb::module_& module) {
  nb::class_<AttentionVariant>(module, "AttentionVariant")
      .def(nb::init<float, bool, int64_t, float, std::vector<float>>());
  module.def("block_values", block_values).def("write_kv", write_kv);
  module.def("assign_blocks", assign_blocks)
      .def("copy_blocks", copy_blocks)
      .def("attention", attention);
}

}  // namespace polyrail
