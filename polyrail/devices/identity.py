"""Names the software that a kernel's correctness and speed depend on."""

import hashlib
import inspect
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[1]
SOURCE_SUFFIXES = {".py", ".h", ".cu", ".cpp"}
KERNEL_PACKAGES = ("triton", "pytorch-triton-rocm", "triton-rocm", "flagtree", "flash-attn-3")


@cache
def software_identity(plugin: type) -> dict[str, str]:
    """Sources are hashed, since a checkout's kernels change while its version stays the same."""
    files = [path for part in ("devices", "ops") for path in sorted((PACKAGE / part).rglob("*"))]
    files += _source_of(plugin)
    digest = hashlib.sha256()
    for path in files:
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            digest.update(path.read_bytes())
    plugin_package = plugin.__module__.partition(".")[0]
    versions = {name: _version(name) for name in ("polyrail", plugin_package, *KERNEL_PACKAGES)}
    found = {name: version for name, version in versions.items() if version}
    return found | {"torch": str(torch.__version__), "sources": digest.hexdigest()[:16]}


def _source_of(plugin: type) -> list[Path]:
    try:
        return [Path(inspect.getfile(plugin))]
    except (OSError, TypeError):  # it was defined in an interactive session
        return []


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
