// The Python bindings for compact (12-bit) weights, in the builds that support them.
#pragma once

#include "bind_products.h"

// Without bfloat16 instructions, the weights must already be widened to float32, and expanding them
// as well would slow a batch down.
#if defined(__AVX512BF16__)
namespace polyrail {

inline std::optional<int64_t> compact_size(Tensor weight, bool gated) {
  auto layout = compact_layout(strips_of(weight, gated), matrix<BFloat16>("weight", weight));
  return layout ? std::optional(layout->size()) : std::nullopt;
}

inline CompactLayout layout_of(const Tensor& packed, Strips strips) {
  require(strips.strips() > 0 && strips.in_features % CompactStep::kInputs == 0, "a compact weight",
          "cannot have these sizes");
  auto layout = CompactLayout::of_size(strips, packed.size());
  require(layout.notes_bytes > layout.kFloorsBytes && layout.notes_bytes % kCacheLine == 0,
          "packed", "has the wrong shape");
  return layout;
}

inline Call pack_compact(Tensor weight, bool gated, Tensor packed) {
  CompactLayout layout = layout_of(packed, strips_of(weight, gated));
  return PackCompact{layout, matrix<BFloat16>("weight", weight),
                     array<uint8_t>("packed", packed, layout.size())};
}

inline Call lookup_compact(Tensor ids, Tensor packed, int64_t out_features, bool gated,
                           Tensor out) {
  Strips strips{matrix("out", out).columns, out_features, gated};
  return lookup_by<ForCompact>(layout_of(packed, strips), ids, packed, out);
}

inline Call compact_linear(Tensor x, Tensor packed, MaybeTensor bias,
                           const ActivationName& activation, bool gated, Tensor out) {
  Strips strips{matrix("x", x).columns, matrix("out", out).columns * (gated ? 2 : 1), gated};
  return linear_by<ForCompact>(layout_of(packed, strips), x, packed, bias, activation, out);
}

inline void define_compact(nb::module_& module) {
  module.def("compact_size", compact_size).def("pack_compact", pack_compact);
  module.def("lookup_compact", lookup_compact).def("compact_linear", compact_linear);
}

}  // namespace polyrail
#else
namespace polyrail {

inline void define_compact(nb::module_&) {}

}  // namespace polyrail
#endif
