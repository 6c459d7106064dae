import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.activation import Activation
from polyrail.ops.cases.experts import CLAMPED_SILU, SQUARED_RELU, call
from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.encodings import ENCODINGS, NUM_MULTIPLIERS, Encoding
from polyrail.ops.quantized import Quantization, QuantizedExperts, QuantizedLinear, QuantizedWeight

INT4 = Quantization(bits=4, group_size=32, symmetric=True)
INT8 = Quantization(bits=8, group_size=32, symmetric=True)
AWQ = Quantization(bits=4, group_size=128, symmetric=False)
Q4_K, Q6_K = Quantization.encoded("q4_k"), Quantization.encoded("q6_k")
MXFP4, FP8 = Quantization.encoded("mxfp4"), Quantization.encoded("fp8", 128)
SILU = Activation(kind="silu", gated=True)


def cases() -> Iterator[Case]:
    per_channel = replace(INT8, group_size=1100, scale_dtype=torch.float32)
    for label, quantization, inner, outer, activation in (
        ("int4", INT4, 1056, 200, None),
        ("int4-odd", INT4, 77, 131, None),
        ("int4-gated", replace(INT4, group_size=64), 160, 2 * 173, SILU),
        ("int4-zeros", AWQ, 384, 192, None),
        ("int4-reordered", replace(AWQ, reordered=True), 256, 72, Activation(kind="gelu")),
        (
            "int4-per-channel",
            replace(AWQ, group_size=300, scale_dtype=torch.bfloat16),
            300,
            64,
            None,
        ),
        ("int8", INT8, 96, 2 * 80, SILU),
        ("int8-squared", INT8, 96, 80, SQUARED_RELU),
        ("int8-zeros", replace(AWQ, bits=8), 200, 70, None),
        ("int8-per-channel", per_channel, 1100, 131, None),
        ("q4_1", Quantization.encoded("q4_1"), 96, 70, None),
        ("q5_0", Quantization.encoded("q5_0"), 160, 2 * 37, SILU),
        ("q5_1", Quantization.encoded("q5_1"), 64, 35, None),
        ("q4_k", Q4_K, 768, 70, None),
        ("q5_k", Quantization.encoded("q5_k"), 512, 2 * 37, SILU),
        ("q6_k", Q6_K, 512, 70, None),
        ("mxfp4", MXFP4, 96, 70, None),
        ("fp8", FP8, 300, 70, None),
        ("fp8-per-channel", replace(FP8, group_size=77), 77, 2 * 37, SILU),
    ):
        op = QuantizedLinear(
            in_features=inner, out_features=outer, activation=activation, quantization=quantization
        )
        for tokens in (1, 19):
            yield Case(f"{label}-{tokens}", op, partial(product, tokens=tokens))
        if activation is None:
            yield Case(f"{label}-lookup", op, _lookup)
    wide = QuantizedLinear(in_features=2048, out_features=2048, quantization=INT4)
    yield Case("int4-decode", wide, partial(product, tokens=1))
    yield Case("int4-prefill", replace(wide, in_features=256, out_features=320), product)

    for label, quantization in (("int4", INT4), ("int4-zeros", AWQ), ("int8", INT8)):
        experts = QuantizedExperts(
            experts=5,
            chosen=2,
            width=160,
            inner=72,
            renormalised=True,
            activation=SILU,
            up_quantization=quantization,
            down_quantization=quantization,
        )
        yield Case(label, experts, _mixture, rounds_inputs=True)
    routed = replace(experts, routed_outside=True)
    yield Case("int8-ungated", replace(routed, activation=SQUARED_RELU), _mixture, True)
    yield Case("int8-biased", replace(routed, activation=CLAMPED_SILU, biased=True), _mixture, True)
    small = replace(routed, experts=3, activation=CLAMPED_SILU, biased=True, width=256, inner=32)
    for label, up, down, inner in (
        ("mxfp4", MXFP4, MXFP4, 96),
        ("fp8", FP8, FP8, 72),
        ("q4_k-and-q6_k", Q4_K, Q6_K, 256),
        ("q4_k-and-int8", Q4_K, INT8, 32),
        ("int4-and-q4_1", INT4, Quantization.encoded("q4_1"), 32),
    ):
        schemes = {"up_quantization": up, "down_quantization": down}
        yield Case(label, replace(small, **schemes, inner=inner, mixed=up != down), _mixture, True)  # type: ignore[arg-type]


def random_weight(of: Quantization, rows: int, inputs: int, make: Inputs) -> QuantizedWeight:
    """Makes a weight that uses every code, and has scales of both signs."""

    def codes(columns: int) -> Tensor:
        return ((make.normal(rows, columns) * 1e4).long() % (2 * of.middle)).to(torch.uint8)

    scales = make.normal(rows, of.groups(inputs)) / (of.middle * math.sqrt(inputs))
    stored = codes(inputs)
    if of.encoding:
        scales = _random_factors(ENCODINGS[of.encoding], scales, make)
    if of.encoding == "fp8":
        stored[stored & 127 == 127] = 0  # These two are NaN.
    return QuantizedWeight(
        stored.to(make.device),
        scales.to(make.device, of.scale_dtype),
        None if of.symmetric else codes(of.groups(inputs)).to(make.device),
        make.ints(make.permutation(inputs)) if of.reordered else None,
    )


def _random_factors(encoding: Encoding, scales: Tensor, make: Inputs) -> Tensor:
    if encoding.values == "e2m1":
        return (scales.abs().log2() + 127).clamp(min=100).round()
    if encoding.num_factors == 1:
        return scales
    floats = scales[..., None]
    if encoding.values == "offset":
        middle = (1 << encoding.bits - 1) * (1 + make.normal(*floats.shape) / 8)
        floats = torch.cat([floats, -floats * middle], dim=-1)
    if not encoding.subgroup_size:
        return floats
    drawn = (make.normal(*scales.shape, NUM_MULTIPLIERS) * 1e4).long()
    multipliers = drawn % 64 if encoding.values == "offset" else drawn % 256 - 128
    return torch.cat([floats / 64, multipliers], dim=-1)


def _roundable(of: Quantization, tokens: int, width: int, make: Inputs) -> Tensor:
    """Makes inputs that are exact in 8 bits, so a kernel that quantises them loses nothing."""
    x = (make.normal(tokens, width) * 40).round().clamp(-127, 127)
    x[:, ::32] = 127
    if of.bits == 8:
        even = x[:, :-1:2]
        x[:, 1::2] = ((even + x[:, 1::2]).clamp(-127, 127) - even).clamp(-125, 125)
        eights = functional.pad(x, (0, -width % 8)).view(tokens, -1, 2, 2, 2)
        eights[:, :, 1] *= eights.abs().sum((2, 4))[..., None] < 253
        x = eights.flatten(1)[:, :width]
    return x * 2.0 ** (torch.arange(tokens)[:, None] % 3 - 7)


def product(op: QuantizedLinear, make: Inputs, tokens: int = 301) -> Call:
    weight = random_weight(op.quantization, op.out_features, op.in_features, make)
    x = _roundable(op.quantization, tokens, op.in_features, make)
    if weight.order is not None:
        x = x[:, weight.order.cpu().argsort()]
    bias = make.parameter("bias", make.normal(op.out_features)) if tokens % 19 == 0 else None
    return partial(op, make.activation(x), op.pack_weight(weight), bias)


def _lookup(op: QuantizedLinear, make: Inputs) -> Call:
    weight = random_weight(op.quantization, op.out_features, op.in_features, make)
    return partial(op.lookup, make.ints([0, op.out_features - 1, 33, 17]), op.pack_weight(weight))


def _mixture(op: QuantizedExperts, make: Inputs) -> Call:
    up = random_weight(op.up_quantization, op.experts * op.up_rows, op.width, make)
    down = random_weight(op.down_quantization, op.experts * op.width, op.inner, make)
    x = make.activation(_roundable(op.up_quantization, 13, op.width, make))
    scores = make.activation(make.normal(13, op.experts))
    return call(op, make, x, scores, op.pack_weight("up", up), op.pack_weight("down", down))
