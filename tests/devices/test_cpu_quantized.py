"""The CPU's integer products on ordinary activations, which the op cases avoid."""

import math
from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.ops.cases.quantized import AWQ, INT4, INT8, SILU, random_weight
from polyrail.ops.conformance import TOLERANCES, Inputs
from tests.devices.cpu_support import assert_rows_are_independent, bind, ints, same_bits

WIDTH, OUTPUTS = 4200, 70  # several chunks, a short last step and a ragged strip
SCHEMES = {
    "int4": INT4,
    "int8": INT8,
    "int4-zeros-reordered": replace(AWQ, reordered=True, scale_dtype=torch.bfloat16),
    "int8-zeros": replace(AWQ, bits=8, group_size=96, scale_dtype=torch.float32),
    "int8-per-channel": replace(INT8, group_size=WIDTH),
    "int4-zeros-per-channel": replace(AWQ, group_size=WIDTH),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)


def weight_of(scheme, rows=OUTPUTS, inputs=WIDTH):
    return random_weight(scheme, rows, inputs, Inputs(None, None, torch.device("cpu")))


def linear(scheme, inputs=WIDTH, outputs=OUTPUTS):
    return ops.QuantizedLinear(in_features=inputs, out_features=outputs, quantization=scheme)


def activations(rows, width=WIDTH):
    """Sizes that differ by row and by group, a few outliers, and a group of zeros."""
    sizes = torch.randn(rows, width // 32 + 1).exp().repeat_interleave(32, dim=1)[:, :width]
    x = torch.randn(rows, width) * sizes * 10 ** (torch.rand(rows, 1) * 8 - 4)
    x[:, 7::500] *= 100
    x[:, 64:96] = 0
    return x


def rounded(x, order, op):
    """What the contract allows: the nearest of 255 levels, in each 32 of the weight's columns."""
    order = torch.arange(x.shape[1]) if order is None else order
    groups = torch.nn.functional.pad(x[:, order], (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if op.native.calls.BOUNDS_INPUTS and op.quantization.bits == 8:
        pairs = groups.unflatten(2, (16, 2)).sum(-1)
        largest = largest.maximum(pairs.abs().amax(-1, keepdim=True))
        fours = (groups.abs() * (127 / 253)).unflatten(2, (4, 2, 2, 2)).sum(-1).sum(3).flatten(2)
        largest = largest.maximum(fours.amax(-1, keepdim=True))
    codes = (groups.double() * (torch.tensor(127.0) / largest)).round()
    return (codes * largest / 127).flatten(1)[:, order.argsort()]


def assert_close_by_row(actual, expected):
    errors = (actual - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() <= TOLERANCES[torch.float32]


@each_scheme
def test_float32_keeps_the_precision_of_its_inputs(devices, scheme):
    op, weight, x = bind(devices, linear(scheme))[0], weight_of(scheme), activations(9)
    expected = x.double() @ scheme.expand(weight).double().T
    assert_close_by_row(op(x, op.pack_weight(weight), None), expected)


@each_scheme
def test_other_dtypes_lose_only_the_rounding_of_their_inputs(devices, scheme):
    op, weight = bind(devices, linear(scheme), torch.bfloat16)[0], weight_of(scheme)
    x = activations(9)
    x = x.lerp(rounded(x, weight.order, op).float(), 0.01)  # so that none is halfway between levels
    expected = rounded(x, weight.order, op) @ scheme.expand(weight).double().T
    assert_close_by_row(op(x, op.pack_weight(weight), None), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_and_inputs_do_not_saturate(devices, bits):
    scheme = replace(AWQ, bits=bits)
    op = bind(devices, linear(scheme, 128, 2), torch.bfloat16)[0]
    ends = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8)
    weight = ops.QuantizedWeight(ends.expand(2, 128), torch.ones(2, 1).half(), ends.flip(0))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 128)
    expected = rounded(x, None, op).float() @ scheme.expand(weight).T
    assert torch.equal(op(x, op.pack_weight(weight), None), expected)


def test_signs_that_match_the_weights_do_not_overflow(devices):
    """Neighbours cancel, so only the limit on their magnitudes keeps these sums within 16 bits."""
    op = bind(devices, linear(INT8, 128, 2), torch.bfloat16)[0]
    codes = torch.tensor([[0, 255], [255, 0]], dtype=torch.uint8).repeat(1, 64)
    weight = ops.QuantizedWeight(codes, torch.ones(2, 4).half())
    x = torch.tensor([[1.0, -1.0], [-3.0, 3.0]]).repeat(1, 64)
    expected = rounded(x, None, op) @ INT8.expand(weight).double().T
    assert_close_by_row(op(x, op.pack_weight(weight), None), expected)


@each_scheme
@each_dtype
def test_a_row_does_not_depend_on_its_batch(devices, scheme, dtype):
    kernels = bind(devices, linear(scheme), dtype)
    weight = kernels[0].pack_weight(weight_of(scheme))
    assert_rows_are_independent(kernels, lambda op, x: op(x, weight, None), activations(300))


@each_dtype
def test_a_token_does_not_depend_on_how_others_are_routed_even_in_a_replay(devices, dtype):
    shape = {"experts": 4, "chosen": 2, "width": 96, "inner": 45, "renormalised": True}
    schemes = {"up_quantization": AWQ, "down_quantization": replace(AWQ, group_size=32)}
    kernels = bind(devices, ops.QuantizedExperts(**shape, **schemes, activation=SILU), dtype)
    up = kernels[0].pack_weight("up", weight_of(AWQ, 4 * 90, 96))
    down = kernels[0].pack_weight("down", weight_of(schemes["down_quantization"], 4 * 96, 45))
    x, scores = torch.randn(300, 96), torch.zeros(300, 4)
    devices[0].recorder.begin()
    out = kernels[0](x, scores, up, down)
    replay = devices[0].recorder.end()
    scores.normal_()[:, 1] += 3
    replay()
    assert same_bits(out, kernels[1](x, scores, up, down))
    assert_rows_are_independent(kernels, lambda op, *rows: op(*rows, up, down), x, scores)


@each_scheme
@each_dtype
def test_a_bad_input_spoils_its_own_row_and_no_other(devices, scheme, dtype):
    op, x = bind(devices, linear(scheme), dtype)[0], activations(7)
    x[1, 5], x[2, -1], x[3, 70], x[4], x[5] = math.nan, math.inf, -math.inf, 0, 1e-39
    y = op(x, op.pack_weight(weight_of(scheme)), None)
    assert y.isfinite().sum(1).tolist() == [OUTPUTS, 0, 0, 0, OUTPUTS, OUTPUTS, OUTPUTS]


@each_scheme
def test_packing_loses_nothing_and_adds_nothing(devices, scheme):
    op, weight = bind(devices, linear(scheme, 4096, 128))[0], weight_of(scheme, 128, 4096)
    packed = op.pack_weight(weight)
    assert torch.equal(op.lookup(ints(range(128)), packed), scheme.expand(weight))
    assert packed[0].nbytes == scheme.size(128, 4096) + 4 * 4096 * scheme.reordered


def test_a_weight_that_belies_its_description_is_refused(devices):
    scheme = replace(AWQ, reordered=True)
    op, weight = bind(devices, linear(scheme))[0], weight_of(scheme)
    with pytest.raises(ValueError, match="scales has the wrong number of columns"):
        op.pack_weight(weight._replace(scales=weight.scales[:, 1:]))
    with pytest.raises(ValueError, match="zeros must be given"):
        op.pack_weight(weight._replace(zeros=None))
    with pytest.raises(IndexError, match="the order names no input"):
        op.pack_weight(weight._replace(order=weight.order + 1))
    with pytest.raises(IndexError, match="an id is outside the table"):
        op.lookup(ints([OUTPUTS]), op.pack_weight(weight))
