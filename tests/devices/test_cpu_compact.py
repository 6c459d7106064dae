"""Compact weights are bfloat16 weights in fewer bytes, so they must give the same bits."""

import math
from importlib import import_module

import pytest
import torch

from polyrail import Engine, SamplingParams, ops
from polyrail.devices.cpu.matmuls import Linear
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from polyrail.devices.cpu.trial_matmul import COMPACT, TrialMatmul
from tests.devices.cpu_support import assert_rows_are_independent, bind, ints, same_bits
from tests.tiny import write_tiny

GATED = ops.Activation(kind="silu", gated=True)
COMPACTING = [
    build
    for build in runnable_builds()
    if hasattr(import_module(f"polyrail.devices.cpu._{build}"), "compact_size")
]

pytestmark = pytest.mark.parametrize("devices", COMPACTING, indirect=True)


@pytest.fixture
def linear(devices):
    def kernels(weight, activation=None):
        outputs, inputs = weight.shape
        op = ops.Linear(in_features=inputs, out_features=outputs, activation=activation)
        return bind(devices, op, torch.bfloat16)

    return kernels


def test_the_trials_of_both_layouts_agree(devices):
    """Tuning rules out a candidate whose result differs from the default's."""
    native = devices[1].native
    tuning = devices[1].matmul_tuner.tuning(COMPACT)
    assert same_bits(*(TrialMatmul(native, kind)(tuning, 3) for kind in (COMPACT, "bfloat16")))


def with_strays(outputs, inputs):
    """Rows of many sizes, with strays at both ends, side by side, and at random."""
    weight = torch.randn(outputs, inputs) * 2.0 ** torch.randint(-20, 20, (outputs, 1))
    weight[torch.rand(weight.shape) < 2e-4] *= 1e-6
    weight[0, :2], weight[-1, -1], weight[1] = weight[0, :2] * 1e-7, -0.0, 0
    return weight.bfloat16()


def compacted(op, weight):
    packed = op.pack("weight", weight)
    assert packed.dtype == torch.uint8
    return packed


@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"),
    [(200, 136, None), (70, 4504, None), (2 * 173, 1032, GATED)],
)
def test_products_have_the_bits_of_dense_ones(linear, monkeypatch, outputs, inputs, activation):
    weight = with_strays(outputs, inputs)
    crowded, _ = kernels = linear(weight, activation)
    compact, x, bias = compacted(crowded, weight), torch.randn(300, inputs), torch.randn(outputs)
    # The first rows pick out single weights, so that no larger one can hide a stray.
    x[:3] = torch.eye(inputs)[[0, 1, -1]]
    monkeypatch.setattr(Linear, "_compacted", lambda *_: None)
    dense = crowded.pack("weight", weight)
    assert compact.nbytes < 0.8 * dense.nbytes
    for given in (bias, None):
        assert same_bits(crowded(x, compact, given), crowded(x, dense, given))
    assert_rows_are_independent(kernels, lambda op, rows: op(rows, compact, None), x)


def test_a_product_reads_every_weight_as_it_was(linear):
    weight = with_strays(130, 1032)
    op = linear(weight)[0]
    assert torch.equal(op(torch.eye(1032), compacted(op, weight), None).T, weight.float())


def test_every_bfloat16_comes_back_as_a_code_and_as_a_stray(linear):
    every = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    by_exponent = every.view(2, 256, 128).transpose(0, 1).reshape(256, 256)
    # A row has one exponent's values, beside ones that put them at each height over the floor.
    rises = (torch.arange(256)[:, None] + torch.arange(16)).clamp(max=255)
    highest = (rises << 7).to(torch.int16).view(torch.bfloat16)
    codes = torch.cat([by_exponent.repeat_interleave(16, 0), highest.view(-1, 1).expand(-1, 8)], 1)
    strays = torch.full((4096, 16 * 1032), math.inf, dtype=torch.bfloat16)
    strays[:, ::1032] = every.view(4096, 16)
    for weight in (codes, codes.roll(2, 1), strays):
        op = linear(weight)[0]
        packed = compacted(op, weight)
        for ids in torch.arange(4096, dtype=torch.int32).split(512):
            assert same_bits(op.lookup(ids, packed), weight[ids].float())


@pytest.mark.parametrize(
    "weight",
    [
        lambda: torch.randn(128, 512) * (torch.rand(128, 512) < 0.5),
        lambda: torch.randn(64 * 600, 64).index_fill(1, ints([0]).long(), 1e9),
        lambda: torch.cat([torch.eye(64) + 1e-9, torch.ones(64 * 1200, 64)]),
        lambda: torch.randn(128, 516),
    ],
    ids=["pruned", "outliers", "one-bad-strip", "odd-width"],
)
def test_a_weight_that_would_not_gain_stays_dense(linear, weight):
    weight = weight().bfloat16()
    op = linear(weight)[0]
    packed = op.pack("weight", weight)
    assert packed.dtype == torch.bfloat16
    assert same_bits(op.lookup(ints(range(128)), packed), weight[:128].float())


def test_strays_are_kept_where_subnormals_are_flushed(linear):
    weight = with_strays(130, 1032)
    op = linear(weight)[1]  # it runs on this thread alone
    torch.set_flush_denormal(True)
    try:
        packed = compacted(op, weight)
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(op.lookup(ints(range(130)), packed), weight.float())


def test_a_model_reads_less_and_scores_the_same(devices, tmp_path, monkeypatch):
    def run():
        with Engine(tmp_path, dtype="bfloat16") as engine:
            params = SamplingParams(max_tokens=8, min_tokens=8, num_beams=3, logprobs=4)
            results = engine.generate([list(range(5, 60)), [7, 8, 9]], params)
            return [one.outputs for one in results], engine.info.weight_bytes

    write_tiny(tmp_path, hidden_size=128, intermediate_size=256)
    monkeypatch.setenv(BUILD_VARIABLE, devices[0].native.build)
    outputs, compact_bytes = run()
    monkeypatch.setattr(Linear, "_compacted", lambda *_: None)
    dense_outputs, dense_bytes = run()
    assert outputs == dense_outputs
    assert 0.75 < compact_bytes / dense_bytes < 0.85


def test_bad_ids_and_sizes_are_refused(linear):
    weight = with_strays(200, 1024)
    op = linear(weight)[0]
    packed = compacted(op, weight)
    with pytest.raises(IndexError, match="outside the table"):
        op.lookup(ints([200]), packed)
    for size in (0, len(packed) // 2, len(packed) - 1):
        with pytest.raises(ValueError, match="wrong shape"):
            op(torch.ones(1, 1024), packed[:size], None)
    weight[:, ::2] = 0
    with pytest.raises(IndexError, match="too small"):
        op.call("pack_compact", weight, False, packed)
