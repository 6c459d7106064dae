"""Decides whether intel-extension-for-pytorch (IPEX), which is never required, can be used."""

import logging
from importlib import metadata

import torch

from polyrail.devices.probing import import_failure
from polyrail.ops import Op

logger = logging.getLogger(__name__)

PACKAGE = "intel-extension-for-pytorch"
OLDEST = (2, 8)
"""Earlier releases take the arguments of paged attention in another order."""


def ipex_version() -> str | None:
    try:
        return metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return None


def ipex_kernels() -> list[type[Op]]:
    if (version := ipex_version()) is None:
        return []
    if reason := _mismatch(version) or import_failure("intel_extension_for_pytorch"):
        logger.warning("%s %s is not used: %s.", PACKAGE, version, reason)
        return []
    from polyrail.devices.vendors.xpu.kernels import KERNELS

    return list(KERNELS)


def _mismatch(version: str) -> str | None:
    """Checks only the version, because importing IPEX with the wrong torch exits the process."""
    if _release(version) != _release(torch.__version__):
        return f"it was not built for torch {torch.__version__}"
    if _release(version) < OLDEST:
        return "Polyrail needs {}.{} or later".format(*OLDEST)
    return None if "xpu" in version else "it is the CPU build, and Intel GPUs need the +xpu one"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
