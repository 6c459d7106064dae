"""Compiles the kernels on first use, and keeps the result for later starts."""

import fcntl
import hashlib
import logging
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from polyrail.devices.kernels.gpu import entry_points
from polyrail.devices.kernels.gpu.compiler import SOURCES, Compiler
from polyrail.devices.store import CACHE_VARIABLE, cache_folder, warn_unwritable
from polyrail.errors import DeviceError
from polyrail.ops import dtype_name

logger = logging.getLogger(__name__)


def compiled(compiler: Compiler, dtype: torch.dtype) -> Path:
    """Returns the module's path. If several processes start together, only one compiles it."""
    name = f"{compiler.target.arch}-{dtype_name(dtype)}-{_key(compiler, dtype)}.bin"
    try:
        return _compiled_once(compiler, dtype, cache_folder() / name)
    except OSError as error:  # as in a container whose root is read-only
        warn_unwritable(cache_folder(), error.strerror)
    try:
        return _compiled_once(compiler, dtype, Path(_temporary_folder().name) / name)
    except OSError as error:
        raise DeviceError(
            f"cannot write to {cache_folder()} or a temporary folder ({error.strerror}); "
            f"set {CACHE_VARIABLE} to a writable folder"
        ) from error


def _compiled_once(compiler: Compiler, dtype: torch.dtype, module: Path) -> Path:
    if not module.exists():
        module.parent.mkdir(parents=True, exist_ok=True)
        with module.with_suffix(".lock").open("w") as lock:
            # Some network file systems have no locks. Then each compiles, which is still safe.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not module.exists():
                _compile(compiler, dtype, module)
    return module


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It is deleted when the process ends."""
    return tempfile.TemporaryDirectory(prefix="polyrail-")


def _key(compiler: Compiler, dtype: torch.dtype) -> str:
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCES.iterdir())]
    inputs = sources, entry_points.source(), compiler.identity(dtype)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _compile(compiler: Compiler, dtype: torch.dtype, module: Path) -> None:
    """Compiles under a temporary name, so that no process can load a half-written module."""
    logger.info(
        "Compiling the %s kernels for %s in %s with %s. Later starts will reuse them.",
        compiler.target.toolchain.upper(),
        compiler.target.arch,
        dtype_name(dtype),
        compiler.name,
    )
    with tempfile.TemporaryDirectory(dir=module.parent) as scratch:
        draft = Path(scratch) / module.name
        outcome = compiler.compile(dtype, draft)
        if outcome.succeeded:
            draft.replace(module)
            return
    log = module.with_suffix(".log")
    log.write_text(outcome.log)
    lines = outcome.log.strip().splitlines()
    cause = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
    raise DeviceError(
        f"{compiler.name} failed ({' '.join(cause.split())}; the rest is in {log}); {compiler.cure}"
    )
