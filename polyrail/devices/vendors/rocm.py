"""AMD GPUs: the CUDA kernels' sources through HIP, then Triton's kernels."""

from collections.abc import Sequence

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import hip_arch, probe_cuda
from polyrail.ops import Op


class Rocm(Accelerator):
    name = "rocm"
    contract_version = 1
    visibility = "HIP_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"  # torch's name for RCCL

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

        target = gpu.Target("hip", self.arch, lanes=64 if self.arch.startswith("gfx9") else 32)
        return [*gpu.kernels(target), *triton.kernels(), *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Rocm
