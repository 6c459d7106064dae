"""MetaX GPUs, which MACA puts behind `torch.cuda`. They cannot run CUDA binaries."""

from collections.abc import Sequence

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import probe_cuda, tagged_version
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op


class Metax(Accelerator):
    name = "metax"
    contract_version = 1
    visibility = "CUDA_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"  # served by the vendor's own library

    @classmethod
    def probe(cls) -> Probe:
        build, driver = "MetaX's MACA build of torch", "MetaX's driver"
        return probe_cuda(cls.name, build, driver, cls.visibility)

    def identity(self) -> dict[str, str]:
        toolkit = getattr(torch.version, "maca", None) or tagged_version("metax")
        return super().identity() | {"maca": str(toolkit)}

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.metax", cure="MetaX's Triton")
        return [*triton, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Metax
