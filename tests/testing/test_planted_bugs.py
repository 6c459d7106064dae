"""Each bug fails the check that is meant for it, even in the dtype with the widest tolerance."""

from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.core.execution.graphs import GraphCache
from polyrail.core.options import EngineOptions
from polyrail.devices.cpu import kernels, matmuls
from polyrail.devices.cpu.device import Cpu
from polyrail.devices.cpu.native import Native
from polyrail.testing import all_checks, open_trials


def results(*subjects, **options):
    options = {"device": "cpu", "dtype": "bfloat16", "threads": 1} | options
    with open_trials(EngineOptions(**options)) as [trial]:
        return [check.run(trial) for check in all_checks(trial) if check.subject in subjects]


def failures(*subjects, **options):
    return {result.label: result for result in results(*subjects, **options) if not result.passed}


@pytest.fixture
def plant(monkeypatch):
    """Replaces a method with `bug(original, self, ...)`."""

    def plant(owner, name, bug):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: bug(original, *arguments))

    return plant


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_every_activation_is_not_taken_for_a_bug(monkeypatch, dtype):
    monkeypatch.setattr(Cpu, "activation_dtype", lambda self, dtype: dtype)
    found = results("llama", "gpt2", "bart", dtype=dtype, ops="reference")
    assert len(found) == 11
    assert all(result.error < result.tolerance / 2 for result in found), found


def test_a_wrong_rope(plant):
    plant(kernels.Rope, "__call__", lambda call, op, *x: call(replace(op, interleaved=True), *x))
    assert failures("rope").keys() == {"128of128", "32of64", "10of10"}
    assert failures("llama").keys() == {"chunked-prefill", "decode", "forks", "beams"}


def test_a_missing_mask(plant):
    plant(kernels.Attention, "__call__", lambda call, op, *x: call(replace(op, causal=False), *x))
    assert "chunked-prefill" in failures("gpt2")


def test_a_block_that_is_not_copied(plant):
    plant(kernels.Attention, "copy_blocks", lambda *_: None)
    assert failures("llama").keys() == {"forks", "beams"}


def test_quantised_weights_that_are_packed_wrongly(plant):
    def bug(pack, op, weight):
        return pack(op, weight._replace(scales=weight.scales.roll(1, 1)))

    assert not failures("int4")
    plant(matmuls.QuantizedLinear, "pack_weight", bug)
    assert failures("int4").keys() == {"llama", "gpt2"}


def test_a_sampler_that_gives_all_rows_one_setting(plant, monkeypatch):
    def bug(call, op, logits, settings):
        return call(
            op, logits, torch.cat([settings[:1, :4].expand(len(logits), 4), settings[:, 4:]], 1)
        )

    plant(kernels.Sample, "__call__", bug)
    monkeypatch.setattr(kernels.Sample, "provider", "torch")  # which the CPU cannot record
    assert failures("gpt2").keys() == {"sampling"}


def test_a_recorder_whose_replays_do_nothing(plant):
    def end(end, recorder):
        pending = [end(recorder)]
        return lambda: pending and pending.pop()()

    plant(Native, "end", end)
    assert failures("norm", "llama").keys() == {"capture", "sampling"}  # it replays its counting


def test_a_recording_that_goes_wrong_only_in_a_new_block(plant):
    def bug(call, op, q, cache, rows):
        return call(op, q, cache, replace(rows, block_tables=rows.block_tables.clone()))

    plant(kernels.Attention, "__call__", bug)
    assert failures("llama").keys() == {"capture"}


def test_a_recorder_that_is_never_used(plant):
    plant(GraphCache, "forward", lambda _, graphs, batch: graphs._model(batch))
    assert "no batch of 1 was replayed" in failures("gpt2")["capture"].fault


def test_a_kernel_that_serves_only_its_own_block_size_is_still_tried(monkeypatch):
    class Careless(ops.Attention):
        provider = "careless"

        def unsupported(self):
            return None if self.block_size == 24 else "it needs blocks of 24"

        def copy_blocks(self, cache, sources, targets):
            pass

    monkeypatch.setattr(Cpu, "kernels", lambda self: [Careless])
    monkeypatch.setattr(Cpu, "block_size", 24)
    assert failures("attention").keys() == {"copied-blocks-blocks-of-24"}
