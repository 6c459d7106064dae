"""Compiles the kernels on first use, and keeps the result for later starts."""

import fcntl
import hashlib
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from polyrail.devices.kernels.gpu.toolchain import SOURCES, Compiler
from polyrail.devices.store import CACHE_VARIABLE, cache_folder
from polyrail.errors import DeviceError
from polyrail.ops import dtype_name


def compiled(compiler: Compiler, dtype: torch.dtype) -> Path:
    """Returns the library's path. If several processes start together, only one compiles it."""
    name = f"{compiler.target.arch}-{dtype_name(dtype)}-{_key(compiler, dtype)}.so"
    library = cache_folder() / name
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                # Some network file systems have no locks. Then each compiles, which is still safe.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    _compile(compiler, dtype, library)
    except OSError as error:
        raise DeviceError(
            f"cannot write to {library.parent} ({error.strerror}); "
            f"set {CACHE_VARIABLE} to a writable folder"
        ) from error
    return library


def _key(compiler: Compiler, dtype: torch.dtype) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCES.iterdir())]
    # Different kinds of machine may share one home folder, and so one cache.
    host = platform.machine(), platform.libc_ver()
    return hashlib.sha256(repr((sources, compiler.identity(dtype), host)).encode()).hexdigest()[:16]


def _compile(compiler: Compiler, dtype: torch.dtype, library: Path) -> None:
    """Compiles under a temporary name, so that no process can load a half-written library."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        draft = Path(scratch) / library.name
        done = compiler.compile(dtype, draft)
        if done.returncode == 0:
            draft.replace(library)
            return
    output, log = done.stderr + done.stdout, library.with_suffix(".log")
    log.write_text(output)
    lines = output.strip().splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    raise DeviceError(
        f"{compiler.path} failed ({' '.join(cause.split())}; the rest is in {log}); install a C++ "
        f"compiler and a version of {compiler.toolchain.product} that has {compiler.target.arch}"
    )
