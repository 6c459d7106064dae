"""Quantised weights: what the shared cases miss of the vendor's layouts, and its limits."""

from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.ops.cases.quantized import AWQ, INT4, INT8, random_weight
from polyrail.ops.conformance import Case, Inputs
from tests.rows.ascend.doubles import A2, A3, A950, P310, UNKNOWN, calls
from tests.rows.ascend.test_ops import CASES, passes, recorded

PRODUCT = "npu_weight_quant_batchmatmul"
LINEAR, BY_OUTPUT = (
    CASES[f"quantized_linear-{label}-19"] for label in ("int4", "int8-per-channel")
)
EXPERTS = CASES["quantized_experts-int4"]


def product_and_lookup(op, make):
    weight = op.pack_weight(random_weight(op.quantization, op.out_features, op.in_features, make))
    x = make.activation(make.normal(2, op.in_features))
    bias = make.parameter("bias", make.normal(op.out_features))
    ids = make.ints([*range(0, op.out_features, op.out_features // 50 | 1), op.out_features - 1])
    return lambda: (op(x, weight, bias), op.lookup(ids, weight))


@pytest.mark.parametrize(
    ("quantization", "outputs", "slabs"),
    [
        (replace(AWQ, group_size=32, reordered=True), 65529, 2),
        (replace(INT8, group_size=33, symmetric=False), 65536, 2),
        (INT4, 65528, 1),
        (INT8, 77, 1),
    ],
)
def test_any_number_of_outputs_is_served_in_a_graph(ascend, quantization, outputs, slabs):
    op = ops.QuantizedLinear(in_features=33, out_features=outputs, quantization=quantization)
    device = ascend(A3)
    assert (
        passes(recorded(Case("", op, product_and_lookup), device.recorder), device) == "torch-npu"
    )
    assert calls[PRODUCT] == 2 * slabs  # in the warm-up, and in the capture


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=ops.dtype_name)
@pytest.mark.parametrize("scheme", [INT8, replace(INT8, symmetric=False), AWQ, INT4])
def test_experts_with_no_groups_are_served_in_a_graph(ascend, scheme, dtype):
    up, down = (replace(scheme, group_size=size) for size in (EXPERTS.op.width, EXPERTS.op.inner))
    case = replace(EXPERTS, op=replace(EXPERTS.op, up_quantization=up, down_quantization=down))
    device = ascend()
    assert device.registry(dtype).bind(case.op).capturable
    assert passes(recorded(case, device.recorder), device, dtype) == "torch-npu"


def test_4_bit_codes_are_packed_without_leaving_the_device(ascend):
    device = ascend()
    registry = device.registry(torch.float16)
    op = registry.bind(LINEAR.op)
    make = Inputs(op, registry, device.torch_device)
    weight = random_weight(op.quantization, op.out_features, op.in_features, make)
    syncs = torch.npu.syncs
    op.pack_weight(weight)
    assert (torch.npu.syncs, calls) == (syncs, {})


def test_the_310p_takes_8_bits_with_no_groups(ascend):
    assert passes(BY_OUTPUT, ascend(P310)) == "torch-npu"


@pytest.mark.parametrize(
    ("op", "chip", "dtype", "reason"),
    [
        (LINEAR.op, A2, torch.float32, "not float32"),
        (LINEAR.op, P310, torch.float16, "this chip is 310P"),
        (replace(LINEAR.op, quantization=INT8), P310, torch.float16, "this chip is 310P"),
        (BY_OUTPUT.op, UNKNOWN, torch.float16, "this chip is SoC 104"),
        (replace(LINEAR.op, in_features=65536), A2, torch.float16, "rows of 65535"),
        (EXPERTS.op, A950, torch.float16, "this chip is 950"),
        (EXPERTS.op, A2, torch.float32, "not float32"),
        (
            replace(EXPERTS.op, up_quantization=AWQ, down_quantization=AWQ),
            A2,
            torch.float16,
            "symmetric 4-bit",
        ),
        (replace(EXPERTS.op, width=164), A2, torch.float16, "multiples of 8"),
        (replace(EXPERTS.op, inner=32768), A2, torch.float16, "rows of 65535"),
    ],
)
def test_what_is_beyond_the_vendor_falls_back_at_load(ascend, caplog, op, chip, dtype, reason):
    assert ascend(chip).registry(dtype).bind(op).provider == "reference"
    assert reason in caplog.text
