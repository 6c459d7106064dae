"""Cambricon MLUs, through `torch_mlu`."""

from collections.abc import Sequence

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.probing import package_version, probe_package
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op


class Cambricon(Accelerator):
    name = "cambricon"
    contract_version = 1
    visibility = "MLU_VISIBLE_DEVICES"

    torch_type = "mlu"
    graph_class = "MLUGraph"
    collective_backend = "cncl"

    @classmethod
    def probe(cls) -> Probe:
        cure, driver = "Cambricon's Neuware, and its torch and torch_mlu", "Cambricon's driver"
        return probe_package("torch_mlu", cls.torch_type, cure, driver, cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        if not self.runtime.is_bf16_supported():
            self.dtypes = (torch.float16, torch.float32)

    def identity(self) -> dict[str, str]:
        return super().identity() | {"torch_mlu": package_version("torch_mlu")}

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.mlu", cure="Cambricon's Triton")
        return [*triton, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Cambricon
