"""The cases that check a kernel on first use, at a model's own settings."""

from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.devices import open_device
from polyrail.ops.cases import all_cases
from polyrail.ops.cases.at_settings import MAX_WEIGHTS, TILE, cases_for
from polyrail.ops.conformance import check

HOST = torch.device("cpu")
ATTENTION = ops.Attention(heads=4, kv_heads=2, head_dim=16, scale=0.25, block_size=16)
SILU = ops.Activation(kind="silu", gated=True)
LAST_OF_EACH = {case.op.name: case.op for case in all_cases() if case.label != "int4-prefill"}
VARIANTS = [
    replace(ATTENTION, **variant)
    for variant in (
        {"rope": ops.Rope(head_dim=16, rotary_dim=8), "window": 4096},
        {"relative_reach": 9, "causal": False, "block_size": 1},
        {"prefixed": True, "window": 40},
        {"int8_cache": True, "rope": ops.Rope(head_dim=16, rotary_dim=16), "block_size": 128},
        {"block_size": None, "relative_reach": 9, "causal": False},
    )
]
VARIANTS += [ops.Linear(in_features=8, out_features=300), ops.Norm(kind="rms", width=9, eps=1e-6)]


@pytest.fixture(scope="module")
def cpu():
    yield (device := open_device("cpu"))
    device.close()


@pytest.mark.parametrize("op", [*LAST_OF_EACH.values(), *VARIANTS], ids=lambda op: op.name)
def test_right_kernels_pass(cpu, op):
    cases = cases_for(op)
    assert cases
    assert all(check(case, cpu.registry(torch.bfloat16), HOST).passed for case in cases)


def test_a_wide_window_that_is_off_by_one_fails():
    class OneTooMany(ops.Attention):
        def __call__(self, *arguments):
            return ops.Attention.__call__(replace(self, window=self.window + 1), *arguments)

    registry = ops.OpRegistry([OneTooMany], torch.bfloat16, torch.bfloat16)
    cases = cases_for(replace(ATTENTION, window=4096))
    failed = [case.label for case in cases if not check(case, registry, HOST).passed]
    assert failed == ["decode-window", "mixed-window"]


def test_large_weights_are_cut_and_keep_their_ragged_edge():
    head = cases_for(ops.Linear(in_features=4096, out_features=50257))[0].op
    assert (head.in_features, head.out_features % TILE) == (4096, 50257 % TILE)
    assert head.in_features * head.out_features < 1.1 * MAX_WEIGHTS
    sizes = {"experts": 256, "chosen": 8, "width": 7168, "inner": 2048}
    experts = cases_for(ops.Experts(**sizes, renormalised=True, activation=SILU))[0].op
    assert experts.experts == 256
    assert experts.experts * experts.width * experts.inner <= MAX_WEIGHTS
