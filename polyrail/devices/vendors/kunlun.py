"""Kunlunxin cards, which `torch_xmlir` puts behind `torch.cuda`. They cannot run CUDA binaries."""

import logging
import os
from collections.abc import Sequence

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.probing import Found, PartialProbe, import_failure, package_version
from polyrail.devices.vendors.cuda_vendors import cuda_plugin, probe_cuda
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op

logger = logging.getLogger(__name__)

GRAPHS_VARIABLE = "XMLIR_FORCE_USE_XPU_GRAPH"
"""Kunlunxin's switch for its graphs. Its own engine always exports it before the process starts."""


class Kunlun(Accelerator):
    name = "kunlun"
    contract_version = 1
    visibility = "XPU_VISIBLE_DEVICES"

    torch_type = "cuda"
    graph_class = "CUDAGraph"
    collective_backend = "nccl"  # served by BKCL

    @classmethod
    def probe(cls) -> Probe:
        build, driver = "Kunlunxin's xpytorch (torch_xmlir)", "Kunlunxin's XRE driver"
        if cuda_plugin() == cls.name and (failure := import_failure("torch_xmlir")):
            cure = f"install {driver}, and the xpytorch that matches it"
            return PartialProbe(False, f"{failure}; {cure}", Found.RUNTIME)
        return probe_cuda(cls.name, build, driver, cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        if os.environ.get(GRAPHS_VARIABLE) != "1":
            logger.warning("Graphs are off, which is slower. Export %s=1.", GRAPHS_VARIABLE)
            self.recorder = None

    def identity(self) -> dict[str, str]:
        return super().identity() | {"torch_xmlir": package_version("torch_xmlir")}

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.xpu", cure="FlagTree with its xpu backend")
        return [*triton, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Kunlun
