// The Python bindings for linear layers and experts, dense, compact or quantised.
#include <array>

#include "boundary.h"
#include "experts.h"
#include "headwise_linear.h"
#include "lookup.h"
#include "lora.h"
#include "multipliers.h"

namespace polyrail {
namespace {

template <class Multiplier, class Stored = typename Multiplier::Stored>
Call linear_by(const Tuning& tuning, const typename Multiplier::Layout& layout, Tensor x,
               Tensor packed, MaybeTensor bias, const ActivationName& activation, Tensor out) {
  auto input = matrix("x", x, kAny, layout.in_features);
  require(input.rows > 0 && input.columns > 0, "x", "is empty");
  int64_t outputs = activation ? layout.output_width() : layout.out_features;
  return Linear<Multiplier>{.tuning = tuning,
                            .layout = layout,
                            .x = input,
                            .packed = array<Stored>("packed", packed, layout.size()),
                            .bias = bias ? array("bias", *bias, layout.out_features) : nullptr,
                            .activation = activation_named(activation),
                            .out = matrix("out", out, input.rows, outputs)};
}

template <class Multiplier, class Stored = typename Multiplier::Stored>
Call lookup_by(const typename Multiplier::Layout& layout, Tensor ids, Tensor packed, Tensor out) {
  auto y = matrix("out", out, kAny, layout.in_features);
  return Lookup<typename Multiplier::Layout, Stored>{layout,
                                                     array<Stored>("packed", packed, layout.size()),
                                                     array<int32_t>("ids", ids, y.rows), y};
}

template <class Up, class Down = Up, class Stored = typename Up::Stored>
Call experts_by(const Tuning& tuning, const typename Up::Layout& ups,
                const typename Down::Layout& downs, Tensor x, Tensor shares, Tensor ids, Tensor up,
                Tensor down, MaybeTensor up_bias, MaybeTensor down_bias,
                const std::string& activation, Tensor out) {
  auto input = matrix("x", x, kAny, ups.in_features);
  auto weights = matrix("shares", shares, input.rows);
  auto choices = matrix<int32_t>("ids", ids, input.rows, weights.columns);
  auto up_rows = matrix<Stored>("up", up, kAny, ups.size());
  int64_t count = up_rows.rows, chosen = weights.columns, width = input.columns;
  require(input.rows == 1 || (weights.stride == chosen && choices.stride == chosen), "a routing",
          "must be contiguous");
  auto biases = [&](const MaybeTensor& given, int64_t size) {
    return Matrix<float>{optional_array("a bias", given, count * size), count, size, size};
  };
  require(std::min(downs.in_features, width) > 0, "an expert's sizes", "must be positive");
  require(ups.output_width() == downs.in_features && downs.output_width() == width,
          "an expert's two weights", "must fit each other");
  require(chosen > 0 && chosen <= count, "chosen", "must be from one to all of the experts");
  return Experts<Up, Down>{
      .tuning = tuning,
      .x = input,
      .chosen = chosen,
      .shares = weights.data,
      .ids = choices.data,
      .up = {ups, up_rows, biases(up_bias, ups.out_features), activation_named(activation)},
      .down = {downs, matrix<Stored>("down", down, count, downs.size()), biases(down_bias, width),
               Activation::kNone},
      .out = matrix("out", out, input.rows, width)};
}

Strips strips_of(const Tensor& weight, bool gated) {
  require(weight.ndim() == 2, "weight", "must have two dimensions");
  require(!gated || weight.shape(0) % 2 == 0, "a gated weight", "must have two equal halves");
  return {int64_t(weight.shape(1)), int64_t(weight.shape(0)), gated};
}

int64_t packed_size(Tensor weight, bool gated) {
  return with_type_of(weight,
                      [&]<class W>(W) { return DenseLayout<W>{strips_of(weight, gated)}.size(); });
}

Call pack_linear(Tensor weight, bool gated, Tensor packed) {
  return with_type_of(weight, [&]<class W>(W) -> Call {
    DenseLayout<W> layout{strips_of(weight, gated)};
    return PackDense<W>{layout, matrix<W>("weight", weight),
                        array<W>("packed", packed, layout.size())};
  });
}

Call lookup_linear(Tensor ids, Tensor packed, int64_t out_features, bool gated, Tensor out) {
  Strips strips{matrix("out", out).columns, out_features, gated};
  return with_type_of(
      packed, [&]<class W>(W) { return lookup_by<ForDense<W>>({strips}, ids, packed, out); });
}

Call linear(const Tuning& tuning, Tensor x, Tensor packed, MaybeTensor bias,
            const ActivationName& activation, bool gated, Tensor out) {
  Strips strips{matrix("x", x).columns, matrix("out", out).columns * (gated && activation ? 2 : 1),
                gated};
  return with_type_of(packed, [&]<class W>(W) {
    return linear_by<ForDense<W>>(tuning, {strips}, x, packed, bias, activation, out);
  });
}

Call headwise_linear(const Tuning& tuning, Tensor x, Tensor packed, int64_t in_features,
                     int64_t out_features, Tensor out) {
  return with_type_of(packed, [&]<class W>(W) -> Call {
    require(std::min(in_features, out_features) > 0, "a head's sizes", "must be positive");
    DenseLayout<W> layout{{in_features, out_features, false}};
    auto weights = matrix<W>("packed", packed, kAny, layout.size());
    auto input = matrix("x", x);
    int64_t heads = weights.rows, copied = input.columns - heads * in_features;
    require(input.rows > 0 && heads > 0, "x", "is empty");
    require(copied >= 0 && copied % heads == 0, "x", "must hold whole heads");
    return HeadwiseLinear<ForDense<W>>{
        tuning, layout, input, weights,
        matrix("out", out, input.rows, heads * out_features + copied)};
  });
}

Call segmented_lora(Tensor y, Tensor x, Tensor slots, Tensor table, Tensor weights,
                    const std::vector<int64_t>& splits, int64_t max_rank, Tensor out) {
  auto input = matrix("x", x);
  require(input.rows > 0 && max_rank > 0, "x", "is empty");
  require(!splits.empty() && std::ranges::min(splits) > 0, "splits", "must be positive");
  int64_t width = std::accumulate(splits.begin(), splits.end(), int64_t{0}), size = weights.size();
  return with_type_of(weights, [&]<class W>(W) -> Call {
    return SegmentedLora<W>{.y = matrix("y", y, input.rows, width),
                            .x = input,
                            .slots = array<int32_t>("slots", slots, input.rows),
                            .table = matrix<int32_t>("table", table, kAny, 2 * splits.size()),
                            .weights = array<W>("weights", weights, size),
                            .num_weights = size,
                            .max_rank = max_rank,
                            .splits = splits,
                            .out = matrix("out", out, input.rows, width)};
  });
}

Call experts(const Tuning& tuning, int64_t inner, bool gated, Tensor x, Tensor shares, Tensor ids,
             Tensor up, Tensor down, MaybeTensor up_bias, MaybeTensor down_bias,
             const std::string& activation, Tensor out) {
  int64_t width = matrix("x", x).columns;
  return with_type_of(up, [&]<class W>(W) {
    DenseLayout<W> ups{{width, gated ? 2 * inner : inner, gated}}, downs{{inner, width, false}};
    return experts_by<ForDense<W>>(tuning, ups, downs, x, shares, ids, up, down, up_bias, down_bias,
                                   activation, out);
  });
}

QuantizedLayout quantized_layout(int64_t in_features, int64_t out_features, bool gated, int bits,
                                 int64_t group_size, bool symmetric, bool reordered,
                                 const std::string& scale_dtype, int input_terms) {
  require(std::min(in_features, out_features) > 0, "a weight's sizes", "must be positive");
  require(!gated || out_features % 2 == 0, "a gated weight", "must have two equal halves");
  require(bits == 4 || bits == 8, "bits", "must be 4 or 8");
  require(group_size >= in_features || (group_size > 0 && group_size % kStepInputs == 0),
          "group_size", "must be a multiple of 32, or all of the inputs");
  require(input_terms > 0, "input_terms", "must be positive");
  ScaleType scale_type = scale_dtype == "float16"    ? ScaleType::kFloat16
                         : scale_dtype == "bfloat16" ? ScaleType::kBFloat16
                                                     : ScaleType::kFloat32;
  require(scale_type != ScaleType::kFloat32 || scale_dtype == "float32", scale_dtype.c_str(),
          "is not a dtype for scales");
  Strips strips{in_features, out_features, gated};
  int64_t group_steps = ceil_div(group_size, kStepInputs);
  return {strips, bits, group_steps, symmetric, reordered, scale_type, input_terms};
}

Call pack_quantized(const QuantizedLayout& layout, Tensor codes, Tensor scale_bytes,
                    MaybeTensor zeros, MaybeTensor order, Tensor packed) {
  int64_t rows = layout.out_features, groups = layout.groups();
  require(!zeros == layout.symmetric, "zeros", "must be given unless the weight is symmetric");
  require(!order != layout.reordered, "an order", "must be given if the weight is reordered");
  return PackQuantized{
      .layout = layout,
      .codes = matrix<uint8_t>("codes", codes, rows, layout.in_features),
      .scales = matrix<uint8_t>("scales", scale_bytes, rows, groups * layout.scale_bytes()),
      .zeros = zeros ? matrix<uint8_t>("zeros", *zeros, rows, groups) : Matrix<uint8_t>{},
      .order = order ? array<int32_t>("order", *order, layout.in_features) : nullptr,
      .packed = array<uint8_t>("packed", packed, layout.size())};
}

EncodedLayout encoded_layout(int64_t in_features, int64_t out_features, bool gated,
                             const std::string& name, int64_t group_size, int input_terms) {
  constexpr std::array kNames = {"q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4", "fp8"};
  auto found = std::ranges::find(kNames, name);
  require(found != kNames.end(), name.c_str(), "is not an encoding");
  auto encoding = Encoding(found - kNames.begin());
  if (encoding != Encoding::kFp8)
    require(group_size == (has_multipliers(encoding) ? 256 : 32) && in_features % group_size == 0,
            "a row", "must be whole groups of the encoding's size");
  EncodedLayout layout{quantized_layout(in_features, out_features, gated, 8, group_size, true,
                                        false, "float16", input_terms),
                       encoding};
  layout.bits = bits_of(encoding);
  return layout;
}

Fp8Layout fp8_layout(int64_t in_features, int64_t out_features, bool gated, int64_t group_size) {
  return {encoded_layout(in_features, out_features, gated, "fp8", group_size, 1)};
}

EncodedLayout integer_layout(int64_t in_features, int64_t out_features, bool gated,
                             const std::string& name, int64_t group_size, int input_terms) {
  require(name != "fp8", "fp8", "is not an encoding of integers");
  return encoded_layout(in_features, out_features, gated, name, group_size, input_terms);
}

template <class Layout>
Call pack_encoded(const Layout& layout, Tensor codes, Tensor float_bytes, MaybeTensor multipliers,
                  Tensor packed) {
  int64_t rows = layout.out_features;
  int64_t bytes = layout.groups() * layout.group_floats() * layout.float_bytes();
  require(!multipliers != has_multipliers(layout.encoding), "multipliers",
          "must be given if the encoding has them");
  return PackEncoded{.layout = layout,
                     .codes = matrix<uint8_t>("codes", codes, rows, layout.in_features),
                     .floats = matrix<uint8_t>("scales", float_bytes, rows, bytes),
                     .multipliers = multipliers ? matrix<uint8_t>("multipliers", *multipliers, rows,
                                                                  2 * layout.steps())
                                                : Matrix<uint8_t>{},
                     .packed = array<uint8_t>("packed", packed, layout.size())};
}

// The functions of a quantised weight are overloaded on the type of its layout.
template <class Multiplier, class Layout = typename Multiplier::Layout>
void define_quantized(nb::module_& module, const char* layout_name) {
  nb::class_<Layout>(module, layout_name).def("size", [](const Layout& one) { return one.size(); });
  module.def("lookup_quantized", lookup_by<Multiplier>);
  module.def("quantized_linear", linear_by<Multiplier>);
  module.def("quantized_experts", experts_by<Multiplier>);
}

// Without bfloat16 instructions, the weights must already be widened to float32, and expanding
// compact ones as well would slow a batch down.
#if defined(__AVX512BF16__)
std::optional<int64_t> compact_size(Tensor weight, bool gated) {
  auto layout = compact_layout(strips_of(weight, gated), matrix<BFloat16>("weight", weight));
  return layout ? std::optional(layout->size()) : std::nullopt;
}

CompactLayout layout_of(const Tensor& packed, Strips strips) {
  require(strips.strips() > 0 && strips.in_features % CompactStep::kInputs == 0, "a compact weight",
          "cannot have these sizes");
  auto layout = CompactLayout::of_size(strips, packed.size());
  require(layout.notes_bytes > layout.kFloorsBytes && layout.notes_bytes % kCacheLine == 0,
          "packed", "has the wrong shape");
  return layout;
}

Call pack_compact(Tensor weight, bool gated, Tensor packed) {
  CompactLayout layout = layout_of(packed, strips_of(weight, gated));
  return PackCompact{layout, matrix<BFloat16>("weight", weight),
                     array<uint8_t>("packed", packed, layout.size())};
}

Call lookup_compact(Tensor ids, Tensor packed, int64_t out_features, bool gated, Tensor out) {
  Strips strips{matrix("out", out).columns, out_features, gated};
  return lookup_by<ForCompact>(layout_of(packed, strips), ids, packed, out);
}

Call compact_linear(const Tuning& tuning, Tensor x, Tensor packed, MaybeTensor bias,
                    const ActivationName& activation, bool gated, Tensor out) {
  Strips strips{matrix("x", x).columns, matrix("out", out).columns * (gated && activation ? 2 : 1),
                gated};
  return linear_by<ForCompact>(tuning, layout_of(packed, strips), x, packed, bias, activation, out);
}
#endif

void make_blocking(Blocking* blocking, const std::string& prefetch, int64_t lead,
                   int64_t chunk_bytes, int64_t tile_rows, bool unpacks) {
  Prefetch hint = prefetch == "L1"   ? Prefetch::kIntoL1
                  : prefetch == "L2" ? Prefetch::kIntoL2
                                     : Prefetch::kNonTemporal;
  require(hint != Prefetch::kNonTemporal || prefetch == "non-temporal", prefetch.c_str(),
          "is not a prefetch hint");
  require(std::min({lead, chunk_bytes, tile_rows}) > 0, "a blocking's sizes", "must be positive");
  *blocking = {hint, lead, chunk_bytes, tile_rows, unpacks};
}

void make_tuning(Tuning* tuning, Blocking lone, Blocking few, Blocking many, int64_t block_rows) {
  require(block_rows > 0, "block_rows", "must be positive");
  *tuning = {lone, few, many, block_rows};
}

}  // namespace

void define_products(nb::module_& module) {
  nb::class_<Blocking>(module, "Blocking").def("__init__", make_blocking);
  nb::class_<Tuning>(module, "Tuning").def("__init__", make_tuning);
  module.attr("BOUNDS_INPUTS") = kBoundsInputs;
  module.attr("MOST_TILE_ROWS") = ForQuantized::kMostRows;

  module.def("packed_size", packed_size).def("pack_linear", pack_linear);
  module.def("lookup_linear", lookup_linear).def("linear", linear).def("experts", experts);
  module.def("headwise_linear", headwise_linear).def("segmented_lora", segmented_lora);

  define_quantized<ForQuantized>(module, "QuantizedLayout");
  define_quantized<IntegerMultiplier>(module, "IntegerLayout");
  define_quantized<Fp8Multiplier>(module, "Fp8Layout");
  module.def("quantized_experts", experts_by<ForQuantized, IntegerMultiplier>);
  module.def("quantized_experts", experts_by<IntegerMultiplier, ForQuantized>);
  module.def("quantized_layout", quantized_layout).def("pack_quantized", pack_quantized);
  module.def("integer_layout", integer_layout).def("pack_encoded", pack_encoded<EncodedLayout>);
  module.def("fp8_layout", fp8_layout).def("pack_encoded", pack_encoded<Fp8Layout>);

#if defined(__AVX512BF16__)
  module.def("compact_size", compact_size).def("pack_compact", pack_compact);
  module.def("lookup_compact", lookup_compact).def("compact_linear", compact_linear);
#endif
}

}  // namespace polyrail
