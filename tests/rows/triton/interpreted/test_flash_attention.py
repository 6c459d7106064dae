"""The FlashAttention-3 tier, on a double of that package and above Triton's tier."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from polyrail import ops
from polyrail.core.execution.graphs import is_capturable
from polyrail.devices.accelerator import GraphRecorder
from polyrail.devices.kernels import flash_attention, triton
from polyrail.devices.kernels.triton.kernel import Kernel
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check
from tests.rows.triton import flash_attention_double

HOST = torch.device("cpu")
PROVIDER = "flash-attention-3"
ATTENTION = ops.Attention(heads=6, kv_heads=2, head_dim=64, scale=0.2, block_size=16)
REFUSED = ("int8", "uncached", "relative", "prefixed", "alibi", "odd-heads", "sinks", "latent")
REFUSED += ("odd-latent", "heads-of-512")
CASES = {
    case.label: case
    for case in all_cases()
    if isinstance(case.op, ops.Attention) and not case.label.startswith(REFUSED)
}


@pytest.fixture(autouse=True)
def package(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_attention_double)


def registry(dtype=torch.float16, arch="sm_90", lower_tiers=()):
    tiers = [*flash_attention.kernels(arch, lower_tiers), *lower_tiers]
    return ops.OpRegistry(tiers, dtype, dtype)


def refusal(op, **options):
    ops_registry = registry(**options)
    assert ops_registry.bind(op).provider == "reference"
    (reason,) = ops_registry.bindings[-1].refusals
    assert reason.startswith(f"{PROVIDER}: ")
    return reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=ops.dtype_name)
@pytest.mark.parametrize("label", CASES)
def test_it_matches_the_reference(label, dtype):
    verdict = check(CASES[label], registry(dtype), HOST)
    assert verdict.passed, verdict
    assert verdict.provider == PROVIDER


def test_the_next_tier_rotates_and_writes(monkeypatch):
    launched = []

    def launch(op, name, *arguments, launch=Kernel.launch, **constants):
        launched.append(name)
        launch(op, name, *arguments, **constants)

    monkeypatch.setattr(Kernel, "launch", launch)
    assert check(CASES["step-rope"], registry(lower_tiers=triton.kernels()), HOST).passed
    assert launched == ["rotate", "write_kv"]


def test_it_stays_capturable_above_a_tier_that_is_not():
    op = registry().bind(ATTENTION)
    cache, k = torch.zeros(op.cache_shape(1), dtype=op.dtype), torch.ones(1, 128)
    op.write(cache, k, k, torch.zeros(1).int())
    assert is_capturable(op, GraphRecorder(None, None))


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"arch": "sm_120"}, "needs a Hopper card (sm_90), and this one is sm_120"),
        ({}, {"dtype": torch.float32}, "float16"),
        ({"block_size": None}, {}, "with a KV cache"),
        ({"alibi_slopes": (0.5,) * 6}, {}, "ALiBi"),
        ({"head_dim": 20}, {}, "not a multiple of 8"),
        ({"head_dim": 264}, {}, "wider than 256"),
        ({"int8_cache": True}, {}, "int8_cache"),
        ({"prefixed": True}, {}, "prefixed"),
        ({"relative_reach": 9}, {}, "relative_reach"),
    ],
)
def test_it_names_what_it_cannot_do(changes, options, reason):
    assert reason in refusal(replace(ATTENTION, **changes), **options)


@pytest.mark.parametrize(
    ("flag", "changes", "reason"),
    [
        ("LOCAL", {"window": 9}, "FLASH_ATTENTION_DISABLE_LOCAL"),
        ("SOFTCAP", {"soft_cap": 9.0}, "FLASH_ATTENTION_DISABLE_SOFTCAP"),
        ("HDIM256", {"head_dim": 200}, "wider than 192"),
    ],
)
def test_a_partial_build_serves_only_what_it_has(flag, changes, reason, monkeypatch):
    flags = {"FLASHATTENTION_DISABLE_PAGEDKV": False, f"FLASHATTENTION_DISABLE_{flag}": True}
    config = SimpleNamespace(CONFIG={"build_flags": flags})
    monkeypatch.setitem(sys.modules, "flash_attn_config", config)
    assert reason in refusal(replace(ATTENTION, **changes))
    assert registry().bind(ATTENTION).provider == PROVIDER


def test_a_package_that_does_not_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "flash_attn_interface.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.delitem(sys.modules, "flash_attn_interface")
    monkeypatch.syspath_prepend(tmp_path)
    assert "flash_attn_interface does not load (undefined symbol)" in refusal(ATTENTION)


def test_nothing_is_said_where_it_is_not_installed(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "flash_attn_interface")
    assert registry(lower_tiers=triton.kernels()).bind(ATTENTION).provider == "triton"
    assert not caplog.text
