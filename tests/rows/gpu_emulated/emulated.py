"""A card whose memory is the host's, and whose compilers are those in `toolkit/`."""

from pathlib import Path
from types import SimpleNamespace

import torch

from polyrail.devices import Device, Probe
from polyrail.devices.kernels import gpu

TOOLKIT = Path(__file__).with_name("toolkit")
CUDA, HIP = gpu.Target("cuda", "sm_90", 32), gpu.Target("hip", "gfx90a", 64)
STREAM = 0x5EED00005EED  # the only one that the emulation takes


class Card(Device):
    name = "emulated"
    contract_version = 1
    description = "an emulated card"
    collective_backend = "gloo"
    torch_device = torch.device("cpu")

    def __init__(self, target):
        self.target = target
        self.stream = SimpleNamespace(cuda_stream=STREAM)
        self.runtime = SimpleNamespace(current_stream=lambda: self.stream)

    @classmethod
    def probe(cls):
        return Probe(True, cls.description)

    def free_memory(self):
        return 20_000_000

    def kernels(self):
        return gpu.kernels(self.target)
