"""NVIDIA GPUs: FlashAttention-3 where it is installed, the CUDA kernels, then Triton's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import probe_cuda
from polyrail.ops import Op

if TYPE_CHECKING:
    from polyrail.devices.kernels.gpu import Target


class Nvidia(Accelerator):
    name = "nvidia"
    contract_version = 1
    visibility = "CUDA_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"
    captures_collectives = True

    @classmethod
    def probe(cls) -> Probe:
        driver = f"an NVIDIA driver for CUDA {torch.version.cuda}"
        return probe_cuda(cls.name, "a CUDA build of torch", driver, cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        card = self.runtime.get_device_properties(self.torch_device.index)
        self.compute_capability = 10 * card.major + card.minor
        self.arch = f"sm_{self.compute_capability}"
        if card.major < 8:  # torch would emulate bfloat16
            self.dtypes = (torch.float16, torch.float32)

    def kernels(self) -> Sequence[type[Op]]:
        from polyrail.devices.kernels import flash_attention, gpu, triton

        tiers = [*gpu.kernels(self._target()), *triton.kernels(), *TORCH_KERNELS]
        return [*flash_attention.kernels(self.arch, tiers), *tiers]

    def identity(self) -> dict[str, str]:
        from polyrail.devices.kernels import gpu

        return super().identity() | gpu.identity(self._target(), self.torch_device.index)

    def _target(self) -> "Target":
        from polyrail.devices.kernels import gpu

        card = self.runtime.get_device_properties(self.torch_device.index)
        return gpu.Target("cuda", self.arch, lanes=card.warp_size)


@hookimpl
def polyrail_device() -> type[Device]:
    return Nvidia
