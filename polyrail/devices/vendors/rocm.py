"""AMD GPUs: the CUDA kernels' sources through HIP, then Triton's kernels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import hip_arch, probe_cuda
from polyrail.ops import Op

if TYPE_CHECKING:
    from polyrail.devices.kernels.gpu import Target


class Rocm(Accelerator):
    name = "rocm"
    contract_version = 1
    visibility = "HIP_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"  # torch's name for RCCL
    # Before ROCm 7.2.1, RCCL's watchdog can spoil any capture that closely follows a collective,
    # and only recent builds of torch guard against that. Leaving collectives out of the graph would
    # not avoid it: a capture would then begin right after each one.
    captures_collectives = True

    without_bfloat16: tuple[str, ...] = ("gfx900", "gfx902", "gfx906", "gfx909", "gfx90c", "gfx10")
    """Vega, RDNA 1 and RDNA 2. `torch.cuda.is_bf16_supported` says yes to every HIP card."""

    @classmethod
    def probe(cls) -> Probe:
        driver = "the amdgpu driver, with access to /dev/kfd"
        return probe_cuda(cls.name, "a ROCm build of torch", driver, cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        self.arch = hip_arch(self.torch_device.index)
        if self.arch.startswith(self.without_bfloat16):
            self.dtypes = (torch.float16, torch.float32)

    def kernels(self) -> Sequence[type[Op]]:
        from polyrail.devices.kernels import gpu, triton

        return [*gpu.kernels(self._target()), *triton.kernels(), *TORCH_KERNELS]

    def identity(self) -> dict[str, str]:
        from polyrail.devices.kernels import gpu

        return super().identity() | gpu.identity(self._target(), self.torch_device.index)

    def _target(self) -> "Target":
        from polyrail.devices.kernels import gpu

        card = self.runtime.get_device_properties(self.torch_device.index)
        return gpu.Target("hip", self.arch, lanes=card.warp_size)


@hookimpl
def polyrail_device() -> type[Device]:
    return Rocm
