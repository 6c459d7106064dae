"""Tuning on the host: no choice changes a bit, the fastest is kept, and it is made only once."""

import errno
import logging
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from polyrail import ops
from polyrail.devices import open_device
from polyrail.devices.cpu import device as cpu_device
from polyrail.devices.cpu import host
from polyrail.devices.cpu.trial_matmul import TrialMatmul
from polyrail.devices.cpu.tuning import LEAST_TUNED_WEIGHT, Blocking, MatmulTuner, Tuning, to_native
from polyrail.devices.store import CACHE_VARIABLE
from polyrail.devices.tuning import KIND
from tests.devices.cpu_support import bind, same_bits
from tests.devices.test_cpu_quantized import SCHEMES, WIDTH, activations, linear, weight_of

TUNINGS = [
    Tuning(*[blocking] * 3, block_rows)
    for blocking, block_rows in (
        (Blocking(), 264),
        (Blocking("non-temporal", 512, 12 << 10, 4, unpacks=True), 66),
        (Blocking("L1", 2048, 48 << 10, 16), 20),
        (Blocking("L1", 64, 1, 1), 1),
    )
]


def assert_no_tuning_changes_a_bit(op, weight, monkeypatch):
    for x in map(activations, (1, 7, 70)):
        results = []
        for tuning in TUNINGS:
            chosen = to_native(op.native, tuning)
            monkeypatch.setattr(MatmulTuner, "tuning", lambda *_, chosen=chosen: chosen)
            results.append(op(x, weight, None))
        assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)
@pytest.mark.parametrize("scheme", [None, *SCHEMES.values()], ids=["dense", *SCHEMES])
def test_no_tuning_changes_a_bit(devices, scheme, dtype, monkeypatch):
    if scheme:
        op = bind(devices, linear(scheme), dtype)[0]
        weight = op.pack_weight(weight_of(scheme))
    else:
        op = bind(devices, ops.Linear(in_features=WIDTH, out_features=70), dtype)[0]
        weight = op.pack("weight", torch.randn(70, WIDTH).to(dtype))
    assert_no_tuning_changes_a_bit(op, weight, monkeypatch)


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "int8", "int4"])
def test_a_trial_multiplies_ordinary_numbers(devices, kind):
    """Subnormal numbers would be slow, and a NaN would rule out every candidate."""
    native = devices[1].native
    out = TrialMatmul(native, kind)(to_native(native, TUNINGS[0]), 3)
    assert ((out.abs() > 1e-30) & out.isfinite()).all()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Packs a weight on a new device, where the clock favours one prefetch and one tile."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr("polyrail.devices.cpu.tuning.to_native", lambda native, tuning: tuning)
    tried = []
    monkeypatch.setattr(
        TrialMatmul, "__call__", lambda _, tuning, rows: tried.append(tuning) or torch.ones(1, 1)
    )

    def seconds(call):
        call()
        lone, _, many, _ = tried[-1]
        return 3 - (lone[:2] == ("non-temporal", 2048)) - (many.tile_rows == 4)

    monkeypatch.setattr(cpu_device, "_time_once", seconds)

    def start(size=LEAST_TUNED_WEIGHT, enabled=True):
        tried.clear()
        device = open_device("cpu", 1)
        device.tuner.enabled = enabled
        op = device.registry(torch.float16).bind(
            ops.Linear(in_features=size // 64, out_features=64)
        )
        op.pack("weight", torch.zeros(64, size // 64, dtype=torch.float16))
        found = device.matmul_tuner.tuning("float16"), len(tried), device.store.all(KIND)
        device.close()
        return found

    return start


def test_the_fastest_is_kept_for_the_next_start(start, caplog):
    caplog.set_level(logging.INFO, "polyrail")
    tuning, calls, records = start()
    assert (tuning.lone.prefetch, tuning.lone.lead) == ("non-temporal", 2048)
    assert (tuning.many.tile_rows, tuning.few.prefetch) == (4, "L2")
    assert calls > 0
    assert "prefetching, for 1 row and float16 weights" in caplog.text
    assert start() == (tuning, 0, records)


def test_a_host_that_is_short_of_memory_is_tuned_at_a_later_start(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("polyrail.devices.cpu.tuning.free_memory", lambda: 1 << 20)
        assert start()[1:] == (0, [])
    with mock.patch.object(TrialMatmul, "__call__", side_effect=OSError(errno.ENOMEM, "no memory")):
        assert start()[2] == []
    assert start()[1] > 0


def test_a_cache_folder_that_cannot_be_searched_stops_no_start(start):
    with mock.patch.object(Path, "glob", side_effect=PermissionError):
        assert start()[0].lone.prefetch == "non-temporal"


def test_another_processor_is_tuned_anew(start, monkeypatch):
    start()
    monkeypatch.setattr(cpu_device, "processor", partial(str, "another"))
    assert start()[1] > 0


@pytest.mark.parametrize("options", [{"size": 4096}, {"enabled": False}])
def test_a_small_model_and_an_engine_without_tuning_take_the_defaults(start, options):
    tuning, calls, records = start(**options)
    assert (tuning.lone.prefetch, calls, records) == ("L2", 0, [])


def test_generations_with_one_name_are_told_apart(tmp_path):
    (tmp_path / "proc").mkdir()
    core = "processor\t: {}\ncpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\nMHz\t: {}\n\n"
    (tmp_path / "proc/cpuinfo").write_text(core.format(0, 2600.1) + core.format(1, 3100.5))
    assert host.processor(tmp_path) == "cpu family 25, model 17, model name AMD EPYC"
