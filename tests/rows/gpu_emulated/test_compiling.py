"""Compiling on first use: the cache, and what a user reads when it cannot be done."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels.gpu import cache, library, toolchain
from tests.rows.gpu_emulated.emulated import CUDA, HIP, Card

START = """
import sys, torch
from polyrail import ops
from tests.rows.gpu_emulated.emulated import CUDA, Card

print(flush=True)
sys.stdin.read()
op = Card(CUDA).registry(torch.float32).bind(ops.Activation(kind="relu"))
print(op.provider, op(torch.tensor([[-1.0, 2.0]])).tolist())
"""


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


def test_concurrent_starts_compile_once(folder, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("COMPILE_LOG", str(log := tmp_path / "log"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", START]
    starts = [subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) for _ in range(3)]
    for start in starts:
        start.stdout.readline()
    for start in starts:
        start.stdin.close()
    for start in starts:
        with start:
            assert start.stdout.read() == "cuda [[0.0, 2.0]]\n"
    assert isinstance(library.load(CUDA, torch.float32), library.Library)
    assert len(log.read_text().splitlines()) == 1
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".so"]


def test_whatever_changes_the_library_changes_its_name(folder, install_nvcc, tmp_path, monkeypatch):
    def compiled(target=CUDA, dtype=torch.float32):
        return cache.compiled(toolchain.Compiler(target), dtype)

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
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("target", "cure"), [(CUDA, "CUDA toolkit"), (HIP, "HIP SDK")])
def test_no_toolchain(target, cure, tmp_path, monkeypatch):
    homeless = replace(toolchain.TOOLCHAINS[target.toolchain], usual_homes=())
    monkeypatch.setitem(toolchain.TOOLCHAINS, target.toolchain, homeless)
    for variable in ("PATH", *homeless.home_variables):
        monkeypatch.setenv(variable, str(tmp_path))
    assert f"{homeless.program} was not found; install" in refusal(target)
    assert cure in refusal(target)


def test_a_failed_compile_leaves_its_log_and_no_library(folder, install_nvcc):
    install_nvcc(
        'echo half > "${@: -1}"; echo a warning >&2\n'
        "echo 'nvcc fatal   : Unsupported gpu architecture' >&2; exit 1"
    )
    reason = refusal()
    (log,) = folder.glob("*.log")
    assert f"(nvcc fatal : Unsupported gpu architecture; the rest is in {log}); install" in reason
    assert "a warning" in log.read_text()
    assert not list(folder.rglob("*.so"))


def test_a_damaged_library(folder, install_nvcc):
    install_nvcc('echo damaged > "${@: -1}"')
    assert f"delete {folder}" in refusal()


def test_a_cache_that_cannot_be_written(folder):
    folder.write_text("a file is in the way")
    assert "set POLYRAIL_KERNEL_CACHE" in refusal()


def test_a_driver_that_is_too_old(card, monkeypatch):
    monkeypatch.setenv("EMULATED_DRIVER_ERROR", "driver version is insufficient")
    assert "(driver version is insufficient); install" in refusal(card.target)


def test_a_hip_that_is_not_torchs(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    assert "install version 7" in refusal(HIP)
