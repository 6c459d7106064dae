"""Kunlunxin cards, which `torch_xmlir` puts behind `torch.cuda`. They cannot run CUDA binaries."""

from collections.abc import Sequence

from polyrail.devices import TORCH_KERNELS, Accelerator, Device, Probe, hookimpl
from polyrail.devices.probing import import_failure
from polyrail.devices.vendors.cuda_vendors import cuda_plugin, probe_cuda
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op


class Kunlun(Accelerator):
    name = "kunlun"
    contract_version = 1
    visibility = "XPU_VISIBLE_DEVICES"

    torch_type = "cuda"
    collective_backend = "nccl"  # served by BKCL

    @classmethod
    def probe(cls) -> Probe:
        build, driver = "Kunlunxin's xpytorch (torch_xmlir)", "Kunlunxin's XRE driver"
        if cuda_plugin() == cls.name and (failure := import_failure("torch_xmlir")):
            return Probe(False, f"{failure}; install {driver}, and the xpytorch that matches it")
        return probe_cuda(cls.name, build, driver, cls.visibility)

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.xpu", cure="FlagTree with its xpu backend")
        return [*triton, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Kunlun
