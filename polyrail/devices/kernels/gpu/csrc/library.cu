// The C interface: each function picks a kernel's variant and queues it on the caller's stream.
// Nothing here waits or allocates, so all of it can be recorded. wrappers.py checks the arguments.

#include "activation.h"
#include "attention.h"
#include "kv_cache.h"
#include "norm.h"
#include "quantized.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using namespace polyrail;

namespace {

template <template <int> class Kernel, class... Arguments>
Failure launch_widest(Stream stream, bool vectors, const Arguments&... arguments) {
  auto start = [&](auto kernel) { return launch(stream, kernel.grid(), kernel); };
  return vectors ? start(Kernel<kVector>{arguments...}) : start(Kernel<1>{arguments...});
}

Failure attend(Stream stream, const Decode& decode) {
  auto start = [&](auto kernel) { return launch(stream, kernel.grid(), kernel, kDecodeThreads); };
  if (!rows_are_whole_vectors(decode.keys, decode.values) || decode.head_dim % kVector != 0)
    return start(Attend<1, 1>(decode));
  if (decode.group == 1) return start(Attend<kVector, 1>(decode));
  if (decode.group == 2) return start(Attend<kVector, 2>(decode));
  return start(Attend<kVector, 4>(decode));
}

template <int kBits, class... Arguments>
Failure multiply(Stream stream, int tokens, const Arguments&... arguments) {
  auto start = [&](auto kernel) { return launch(stream, kernel.grid(), kernel, kProductThreads); };
  if (tokens == 1) return start(QuantizedProduct<kBits, 1>{arguments...});
  if (tokens == 2) return start(QuantizedProduct<kBits, 2>{arguments...});
  return start(QuantizedProduct<kBits, 4>{arguments...});
}

}  // namespace

// Fails if the driver is too old for this library, or the card is not the one compiled for.
EXPORT Failure polyrail_check() { return find_on_device<Sample>(); }

EXPORT Failure polyrail_norm(Stream stream, const Elements& x, const Elements& residual,
                             const Elements& out, const Elements& total, const Elements& weight,
                             const Elements& bias, int centred, float eps) {
  bool vectors = rows_are_whole_vectors(x, residual, out, total, weight, bias);
  return launch_widest<Norm>(stream, vectors, x, residual, out, total, weight.data, bias.data,
                             centred != 0, eps);
}

EXPORT Failure polyrail_activation(Stream stream, const Elements& x, const Elements& out,
                                   Function function) {
  return launch_widest<Activation>(stream, rows_are_whole_vectors(x, out), x, out, function);
}

EXPORT Failure polyrail_rope_and_write(Stream stream, const Elements& q, const Elements& q_out,
                                       const Elements& k, const Elements& k_out, const Elements& v,
                                       const Elements& v_out, const Matrix<int>& slots,
                                       const Matrix<float>& angles, int head_dim, int interleaved) {
  bool vectors = rows_are_whole_vectors(q, q_out, k, k_out, v, v_out) && head_dim % kVector == 0 &&
                 angles.columns / 2 % kVector == 0;
  return launch_widest<RopeAndWrite>(stream, vectors, q, q_out, k, k_out, v, v_out, slots.data,
                                     angles, head_dim, interleaved != 0);
}

EXPORT Failure polyrail_copy_blocks(Stream stream, const Elements& keys, const Elements& values,
                                    const Matrix<int>& sources, const Matrix<int>& targets) {
  bool vectors = rows_are_whole_vectors(keys, values);
  return launch_widest<CopyBlocks>(stream, vectors, keys, values, sources, targets);
}

EXPORT Failure polyrail_decode(Stream stream, const Elements& q, const Elements& keys,
                               const Elements& values, const Matrix<int>& block_tables,
                               const Matrix<int>& lengths, const Matrix<float>& slopes,
                               const Elements& relative_bias, const Matrix<float>& pieces,
                               const Elements& out, int head_dim, int block_size, int window,
                               float scale, float soft_cap) {
  int heads = q.columns / head_dim, group = q.columns / keys.columns;
  int splits = pieces.rows / (q.rows * heads);
  Decode decode{q,      keys,  values,  block_tables, lengths.data, slopes.data, relative_bias,
                pieces, out,   heads,   group,        splits,       head_dim,    block_size,
                window, scale, soft_cap};
  if (Failure failure = attend(stream, decode)) return failure;
  Merge merge{decode};
  return launch(stream, merge.grid(), merge, kDecodeThreads);
}

// A negative `function` means that there is no activation.
EXPORT Failure polyrail_quantized_product(Stream stream, const Matrix<uint32_t>& words,
                                          const Matrix<char>& scales, const Matrix<uint8_t>& zeros,
                                          ScaleType scale_type, int bits, int group_size,
                                          const Elements& x, const Elements& bias,
                                          const Elements& out, Function function) {
  QuantizedWeight weight{words, scales, zeros, scale_type, bits, group_size};
  bool activated = int(function) >= 0;
  return bits == 4 ? multiply<4>(stream, x.rows, weight, x, out, bias.data, activated, function)
                   : multiply<8>(stream, x.rows, weight, x, out, bias.data, activated, function);
}

EXPORT Failure polyrail_quantized_lookup(Stream stream, const Matrix<uint32_t>& words,
                                         const Matrix<char>& scales, const Matrix<uint8_t>& zeros,
                                         ScaleType scale_type, int bits, int group_size,
                                         const Matrix<int>& ids, const Matrix<int>& order,
                                         const Elements& out) {
  QuantizedLookup lookup{
      {words, scales, zeros, scale_type, bits, group_size}, ids.data, order.data, out};
  return launch(stream, lookup.grid(), lookup);
}

EXPORT Failure polyrail_sample(Stream stream, const Elements& logits, const Matrix<float>& settings,
                               const Matrix<int>& tokens) {
  return launch(stream, dim3(logits.rows), Sample{logits, settings, tokens.data});
}
