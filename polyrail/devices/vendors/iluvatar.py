"""Iluvatar GPUs, which CoreX puts behind `torch.cuda`. They cannot run CUDA binaries."""

from collections.abc import Sequence

from polyrail.devices import TORCH_KERNELS, Accelerator, Device, Probe, hookimpl
from polyrail.devices.vendors.cuda_vendors import probe_cuda, tagged_version
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op


class Iluvatar(Accelerator):
    name = "iluvatar"
    contract_version = 1
    visibility = "CUDA_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"  # served by the vendor's own library

    @classmethod
    def probe(cls) -> Probe:
        build, driver = "Iluvatar's CoreX build of torch", "Iluvatar's driver"
        return probe_cuda(cls.name, build, driver, cls.visibility)

    def identity(self) -> dict[str, str]:
        return super().identity() | {"corex": tagged_version("corex") or "unknown"}

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.iluvatar", cure="Iluvatar's Triton")
        return [*triton, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Iluvatar
