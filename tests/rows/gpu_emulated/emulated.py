"""A card whose memory is the host's, and whose compilers and driver are those in `toolkit/`."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import pytest
import torch

from polyrail.devices import Device, Probe
from polyrail.devices.kernels import gpu
from polyrail.devices.kernels.gpu.driver import DRIVERS

TOOLKIT = Path(__file__).with_name("toolkit")
CUDA, HIP = gpu.Target("cuda", "sm_90", 32), gpu.Target("hip", "gfx90a", 64)
FIRST_STREAM = 0x5EED00005EED
"""The emulated driver takes one stream on each card: this number plus the card's index."""


def built_driver(folder):
    sources = TOOLKIT / "driver.cpp", TOOLKIT / "include/module.h"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    if not (library := folder / f"driver-{digest[:16]}.so").exists():
        draft = library.with_suffix(".draft")
        subprocess.run(["c++", "-shared", "-fPIC", sources[0], "-o", draft, "-ldl"], check=True)
        draft.replace(library)
    return library


def driver_api():
    """The installed driver, for a test that plays torch's part."""
    return ctypes.CDLL(DRIVERS["cuda"].library)


class Graph:
    """Within `with`, launches are recorded and not run. It keeps the outputs' memory alive."""

    def __enter__(self):
        self.memory, self._patch, allocate = [], pytest.MonkeyPatch(), torch.empty

        def empty(*shape, **how):
            self.memory.append(allocate(*shape, **how))
            return self.memory[-1]

        self._patch.setattr(torch, "empty", empty)
        driver_api().begin_capture()
        return self

    def __exit__(self, *_):
        driver_api().end_capture()
        self._patch.undo()

    def replay(self):
        assert driver_api().replay() == 0


class Card(Device):
    name = "emulated"
    contract_version = 1
    description = "an emulated card"
    collective_backend = "gloo"
    torch_device = torch.device("cpu")

    def __init__(self, target):
        self.target = target

    @classmethod
    def probe(cls):
        return Probe(True, cls.description)

    def free_memory(self):
        return 20_000_000

    def kernels(self):
        return gpu.kernels(self.target)
