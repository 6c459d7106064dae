"""Whether the installed Triton can run kernels here."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from polyrail.errors import first_line


def programs() -> ModuleType:
    return import_module("polyrail.devices.kernels.triton.programs")


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def unavailable(device: torch.device | None = None) -> str | None:
    """Returns why Triton cannot run and what to install, or None if it can run.

    Given a device, it also builds a trial kernel and runs it there.
    """
    try:
        triton = import_module("triton")
        if not interpreted():
            triton.runtime.driver.active.get_current_target()
        if device is not None:
            flag = torch.zeros(1, dtype=torch.int32, device=device)
            programs().raise_flag[(1,)](flag)
            if not flag.item():
                raise RuntimeError("a trial kernel had no effect")
    except Exception as error:  # each vendor's build fails in a way of its own
        build = "the build of triton 3.0 or later that goes with this device's torch"
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return f"Triton is not installed: install {build}"
        # Triton builds a Python extension to launch its kernels.
        tools = "a C compiler, and Python's headers (python3-dev on Debian and Ubuntu)"
        return f"Triton does not work here ({first_line(error)}): install {build}, {tools}"
    return None
