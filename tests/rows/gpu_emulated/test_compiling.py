"""Compiling on first use: the cache, and what a user reads when it cannot be done."""

import logging
import multiprocessing
import shutil
from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels.gpu import cache, entry_points, library, toolchain
from polyrail.devices.kernels.gpu.driver import DRIVERS
from tests.rows.gpu_emulated.emulated import CUDA, HIP, Card, driver_api


@pytest.fixture(autouse=True)
def fresh_process():
    library.load.cache_clear()
    yield
    library.load.cache_clear()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def install_nvcc(tmp_path, monkeypatch):
    def install(script, version="1"):
        nvcc = tmp_path / "cuda" / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(f"#!/bin/bash\n[[ $1 == --version ]] && exec echo {version}\n{script}\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))

    return install


def refusal(target=CUDA):
    registry = Card(target).registry(torch.float32)
    assert registry.bind(ops.Sample()).provider == "reference"
    (reason,) = registry.bindings[0].refusals
    assert "\n" not in reason
    return reason


def test_concurrent_starts_compile_once(folder, tmp_path, monkeypatch):
    def start():
        together.wait()
        op = Card(CUDA).registry(torch.float32).bind(ops.Activation(kind="relu"))
        assert (op.provider, op(torch.tensor([[-1.0, 2.0]])).tolist()) == ("cuda", [[0, 2]])

    monkeypatch.setenv("COMPILE_LOG", str(log := tmp_path / "log"))
    forks = multiprocessing.get_context("fork")
    together, processes = forks.Barrier(3), [forks.Process(target=start) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert isinstance(library.load(CUDA, torch.float32, 0), library.Library)
    assert len(log.read_text().splitlines()) == 1
    assert sorted(path.suffix for path in folder.iterdir()) == [".bin", ".lock"]


def test_whatever_changes_the_module_changes_its_name(folder, install_nvcc, tmp_path, monkeypatch):
    def compiled(target=CUDA, dtype=torch.float32):
        return cache.compiled(toolchain.ToolkitCompiler(target), dtype)

    install_nvcc(script := 'touch "${@: -1}"')
    names = [compiled(), compiled(dtype=torch.float16)]
    assert compiled() == names[0]
    names += [compiled(replace(CUDA, arch="sm_80")), compiled(replace(CUDA, lanes=64))]
    install_nvcc(script, version="2")
    names.append(compiled())
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    names.append(compiled())
    monkeypatch.setattr(cache, "SOURCES", shutil.copytree(cache.SOURCES, tmp_path / "csrc"))
    (cache.SOURCES / "norm.h").write_text("// edited")
    names.append(compiled())
    monkeypatch.delitem(entry_points.ENTRY_POINTS, "Merge")
    names.append(compiled())
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("target", "cure"), [(CUDA, "CUDA toolkit"), (HIP, "HIP SDK")])
def test_no_toolchain(target, cure, tmp_path, monkeypatch):
    homeless = replace(toolchain.TOOLCHAINS[target.toolchain], usual_homes=())
    monkeypatch.setitem(toolchain.TOOLCHAINS, target.toolchain, homeless)
    for variable in ("PATH", *homeless.home_variables):
        monkeypatch.setenv(variable, str(tmp_path))
    assert f"{homeless.program} was not found; install" in refusal(target)
    assert cure in refusal(target)


def test_a_failed_compile_leaves_its_log_and_no_module(folder, install_nvcc):
    install_nvcc(
        'echo half > "${@: -1}"; echo a warning >&2\n'
        "echo 'nvcc fatal   : Unsupported gpu architecture' >&2; exit 1"
    )
    reason = refusal()
    (log,) = folder.glob("*.log")
    assert f"(nvcc fatal : Unsupported gpu architecture; the rest is in {log}); install" in reason
    assert "a warning" in log.read_text()
    assert not list(folder.rglob("*.bin"))


def test_a_damaged_module(folder, install_nvcc):
    install_nvcc('echo damaged > "${@: -1}"')
    assert f"delete {folder}" in refusal()


def test_a_cache_that_cannot_be_written_costs_only_time(folder, install_nvcc, caplog):
    folder.write_text("a file is in the way")
    install_nvcc('echo compiled > "${@: -1}"')
    module = cache.compiled(toolchain.ToolkitCompiler(CUDA), torch.float32)
    assert module.read_text() == "compiled\n"
    assert "Set POLYRAIL_KERNEL_CACHE" in caplog.text


def test_a_driver_that_is_too_old(card, monkeypatch):
    monkeypatch.setenv("EMULATED_DRIVER_ERROR", "driver version is insufficient")
    assert "(driver version is insufficient); install" in refusal(card.target)
    assert driver_api().hipGetLastError() == 0  # which torch would take for an error of its own


def test_a_missing_driver(card, monkeypatch):
    monkeypatch.setattr(DRIVERS[card.target.toolchain], "library", "libmissing.so.1")
    assert "the driver does not load (libmissing.so.1: " in refusal(card.target)
    assert "driver" not in library.identity(card.target, 0)


def test_only_the_first_start_says_that_it_compiles(folder, install_nvcc, caplog):
    caplog.set_level(logging.INFO)
    install_nvcc('touch "${@: -1}"')
    for _ in range(2):
        cache.compiled(toolchain.ToolkitCompiler(CUDA), torch.float16)
    (message,) = caplog.messages
    assert message.startswith("Compiling the CUDA kernels for sm_90 in float16 with ")


@pytest.fixture
def damaged_nvrtc(tmp_path, monkeypatch):
    (wheel := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (wheel / "libnvrtc.so.13").write_text("damaged")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.usefixtures("damaged_nvrtc")
def test_nvcc_serves_where_nvrtc_cannot():
    assert Card(CUDA).registry(torch.float32).bind(ops.Sample()).provider == "cuda"


@pytest.mark.usefixtures("damaged_nvrtc", "folder")
def test_a_refusal_names_both_cuda_compilers(install_nvcc):
    install_nvcc("exit 3")
    first, _, second = refusal().partition("; install nvidia-cuda-nvrtc==13.*; ")
    assert "NVRTC does not load" in first
    assert "nvcc failed (status 3" in second


def test_the_identity_has_the_driver_the_architecture_and_the_compiler(install_nvcc):
    install_nvcc("", version="release 12.4")
    identity = library.identity(CUDA, 0)
    assert identity["architecture"] == "sm_90"
    assert identity["driver"].startswith("13000")
    assert identity["compiler"].endswith("nvcc release 12.4")
    assert library.identity(HIP, 0)["driver"].startswith("60443482")
