"""Every op case, on every CPU build that this host can run, in every dtype."""

from dataclasses import dataclass

import pytest
import torch

from polyrail import ops
from polyrail.core.options import EngineOptions
from polyrail.devices import open_device
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import check
from polyrail.testing import Trial, all_checks

CASES = {case.name: case for case in all_cases()}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", params=runnable_builds())
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BUILD_VARIABLE, request.param)
        device = open_device("cpu", threads=3)
    assert device.native.build == request.param
    yield device
    device.close()


def test_the_kernels_were_built():
    assert "portable" in runnable_builds()


@pytest.mark.parametrize("dtype", DTYPES, ids=ops.dtype_name)
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference(device, name, dtype):
    verdict = check(CASES[name], device.registry(dtype), device.torch_device)
    assert verdict.passed, verdict
    assert verdict.provider == device.native.build


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=ops.dtype_name)
@pytest.mark.parametrize("name", CASES)
def test_reference_holds_with_narrow_activations(name, dtype):
    verdict = check(CASES[name], ops.OpRegistry((), dtype, dtype), torch.device("cpu"))
    assert verdict.passed, verdict


@dataclass(frozen=True, kw_only=True)
class SlightlyWrong(ops.Activation):
    def __call__(self, x):
        return super().__call__(x) * 1.0001


@dataclass(frozen=True, kw_only=True)
class Scribbles(ops.Activation):
    def __call__(self, x):
        y = super().__call__(x)
        x.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return y


@pytest.mark.parametrize("kernel", [SlightlyWrong, Scribbles])
def test_a_faulty_kernel_fails(kernel):
    registry = ops.OpRegistry([kernel], torch.float32, torch.float32)
    assert not check(CASES["activation-silu"], registry, torch.device("cpu")).passed


@dataclass(frozen=True, kw_only=True)
class WrongInItsSmallestRow(ops.Scale):
    def __call__(self, x, row_factors):
        y = super().__call__(x, row_factors)
        y[y.abs().mean(1).argmin()] *= 1.1
        return y


def test_large_rows_do_not_hide_a_small_one_that_is_wrong(device, monkeypatch):
    monkeypatch.setattr(device, "kernels", lambda: [WrongInItsSmallestRow])
    trial = Trial(device, torch.bfloat16, EngineOptions(), timed=False)
    verdict = check(CASES["scale-rows"], trial.registry, device.torch_device)
    assert verdict.error <= verdict.tolerance
    assert verdict.row_error == pytest.approx(0.1, rel=1e-3)
    assert not verdict.passed

    [rows] = (one for one in all_checks(trial) if (one.subject, one.label) == ("scale", "rows"))
    assert rows.run(trial).fault == "the mean error of a row is 0.1, and 0.016 is allowed"


@dataclass(frozen=True, kw_only=True)
class ReadsFreedBlocks(ops.Attention):
    """Gives the keys before the window a weight of zero, and multiplies by their values anyway."""

    extensions = ("int8_cache",)

    def __call__(self, q, cache, rows):
        _, values = self._read(cache, rows.block_tables[:, 0] * self.block_size)
        return super().__call__(q, cache, rows) + 0 * values.sum()


@pytest.mark.parametrize(
    "label", ["window-freed-decode", "window-freed-chunk", "int8-window-freed"]
)
def test_a_kernel_that_reads_freed_blocks_fails(label):
    registry = ops.OpRegistry([ReadsFreedBlocks], torch.float32, torch.float32)
    assert check(CASES["attention-window"], registry, torch.device("cpu")).passed
    assert not check(CASES[f"attention-{label}"], registry, torch.device("cpu")).passed
