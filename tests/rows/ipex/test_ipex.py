from types import SimpleNamespace

import pytest
import torch

from polyrail import Engine, SamplingParams, ops
from polyrail.devices import open_device
from polyrail.devices.vendors.xpu.extension import ipex_kernels
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check
from tests.support import random_ids
from tests.tiny import write_tiny

SERVED = {"norm", "activation", "rope", "attention"}
CASES = {case.name: case for case in all_cases() if case.op.name in SERVED}


def served(op, dtype):
    """What the plugin claims, stated a second time so that a new refusal fails a test."""
    match op:
        case ops.Activation():
            return op.gated and op.kind != "relu" and not op.variant
        case ops.Rope():
            return not op.interleaved
        case ops.Attention():
            sizes = op.head_dim in (64, 128, 256) and op.block_size in (16, 32, 64, 128)
            variants = op.alibi_slopes or op.relative_reach or op.prefixed or op.int8_cache
            variants = variants or op.has_sinks or (op.window and not op.causal)
            return sizes and dtype != torch.float32 and not variants
    return True


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference(name, dtype):
    device, case, dtype = open_device("ipex"), CASES[name], getattr(torch, dtype)
    verdict = check(case, device.registry(dtype), device.torch_device)
    assert verdict.passed, verdict
    assert verdict.provider == ("ipex" if served(case.op, dtype) else "reference")


def test_attention_falls_back_on_cards_that_intel_does_not_test_it_on():
    device = open_device("ipex")
    device.card = SimpleNamespace(has_subgroup_2d_block_io=False)
    assert device.registry(torch.float16).bind(CASES["attention-mixed"].op).provider == "reference"


def test_the_plugin_itself_declines_the_cpu_build(caplog):
    assert ipex_kernels() == []
    assert "2.8.0 is not used: it is the CPU build" in caplog.text


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [("llama", {"head_dim": 64}, SERVED), ("gpt2", {"n_head": 1}, {"norm", "attention"})],
)
def test_a_model_gives_the_references_tokens(tmp_path, family, config, expected):
    model = write_tiny(tmp_path, family, dtype=torch.float16, **config)
    prompts = [random_ids(length, seed=length) for length in (3, 60, 150)]
    params = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0, n=2)
    with Engine(model, device="cpu", ops="reference", dtype="float32") as engine:
        references = engine.generate(prompts, params)
    with Engine(model, device="ipex", max_batch_tokens=100) as engine:
        results = engine.generate(prompts, params)
        bindings = engine.info.ops
    assert {binding.op for binding in bindings if binding.provider == "ipex"} == expected
    for result, reference in zip(results, references, strict=True):
        for ours, theirs in zip(result.outputs, reference.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=0.03)
