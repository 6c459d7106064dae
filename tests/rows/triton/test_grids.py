"""How many programs the ops launch. Nothing is compiled or run."""

import math

import pytest
import torch

from polyrail.devices.kernels import triton
from polyrail.devices.kernels.triton.kernel import Kernel
from polyrail.ops.cases.quantized import AWQ, INT8, SILU
from tests.rows.triton.doubles import EveryCandidate, device_with

LLAMA_3_8B = {
    "qkv": (4096, 6144, None),
    "output": (4096, 4096, None),
    "gate-and-up": (4096, 2 * 14336, SILU),
    "down": (14336, 4096, None),
}


@pytest.fixture
def launches(monkeypatch):
    made = []

    def launch(op, name, grid, *arguments, **constants):
        made.append((name, grid, constants))

    monkeypatch.setattr(Kernel, "launch", launch)
    return made


@pytest.mark.parametrize("scheme", [AWQ, INT8], ids=["int4", "int8"])
@pytest.mark.parametrize("projection", LLAMA_3_8B)
def test_every_candidate_of_a_projection_launches_128_programs(projection, scheme, launches):
    inputs, outputs, activation = LLAMA_3_8B[projection]
    tuner = EveryCandidate()
    op = triton.QuantizedLinear(
        in_features=inputs,
        out_features=outputs,
        activation=activation,
        quantization=scheme,
        dtype=torch.bfloat16,
        device=device_with(tuner),
    )
    x, heights = torch.empty(1024, inputs, dtype=op.dtype, device="meta"), set()
    for tokens in range(1, 1025):
        launches.clear()
        op(x[:tokens], (None, None, None), None)
        products = [launch[1:] for launch in launches if launch[0] == "multiply_quantized"]
        assert len(products) - 1 == len(tuner.results) >= 2
        for grid, tile in products:
            assert math.prod(grid) >= 128, (tokens, grid)
            # Each of them has rows, outputs and columns to work on.
            assert (grid[0] - 1) * tile["tile_rows"] < tokens
            assert (grid[1] - 1) * tile["tile_width"] < tile["width"]
            assert grid[2] * tile["tile_depth"] <= inputs
            heights.add(tile["tile_rows"])
    assert heights == {16, 32, 64, 128, 256}


@pytest.mark.parametrize(("rows", "parts"), [(1, 32), (256, 4), (1024, 1)])
def test_the_fewer_rows_are_sampled_the_more_programs_share_each(rows, parts, launches):
    triton.Sample()(torch.empty(rows, 151936, device="meta"), torch.empty(rows, 5))
    assert {grid for name, grid, _ in launches if name == "search_cutoff"} == {(rows, parts)}
