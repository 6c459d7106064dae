// Which Multiplier this build has for each kind of weight.
#pragma once

#include "dense.h"
#include "encoded_product.h"
#include "quantized_product.h"

#if defined(__AMX_BF16__)
#include "amx_product.h"
#include "amx_quantized_product.h"
#elif defined(__AVX512BF16__)
#include "compact_product.h"
#endif

namespace polyrail {

#if defined(__AMX_BF16__)
template <class W>
using ForDense =
    std::conditional_t<std::is_same_v<W, BFloat16>, AmxMultiplier<DenseReader>, DenseMultiplier<W>>;
using ForCompact = AmxMultiplier<CompactReader>;
using ForQuantized = AmxQuantizedMultiplier;
#else
template <class W>
using ForDense = DenseMultiplier<W>;
using ForQuantized = QuantizedMultiplier;
#if defined(__AVX512BF16__)
using ForCompact = CompactMultiplier;
#endif
#endif

}  // namespace polyrail
