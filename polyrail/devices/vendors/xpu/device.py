from collections.abc import Sequence

import psutil
import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Probe
from polyrail.devices.probing import probe_cards
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.devices.vendors.xpu.extension import ipex_kernels, ipex_version
from polyrail.ops import Op


class Xpu(Accelerator):
    name = "xpu"
    contract_version = 1
    visibility = "ZE_AFFINITY_MASK"

    torch_type = "xpu"
    graph_class = "XPUGraph"
    block_size = 64
    collective_backend = "xccl"

    @classmethod
    def probe(cls) -> Probe:
        if not torch.xpu._is_compiled():
            found = f"torch {torch.__version__} cannot drive these cards"
            return Probe(False, f"{found}; install an XPU build of torch")
        return probe_cards(torch.xpu, "Intel's GPU driver with Level Zero", cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        self.card = self.runtime.get_device_properties(self.torch_device.index)
        present = {
            torch.bfloat16: getattr(self.card, "has_bfloat16_conversions", False),
            torch.float16: self.card.has_fp16,
            torch.float32: True,
        }
        self.dtypes = tuple(dtype for dtype in present if present[dtype])

    def identity(self) -> dict[str, str]:
        versions = {"driver": self.card.driver_version, "ipex": ipex_version() or "none"}
        return super().identity() | versions

    def free_memory(self) -> int:
        try:
            return super().free_memory()
        except (AttributeError, RuntimeError):
            # torch 2.5 cannot report free memory. Nor can integrated GPUs, which share the host's
            # memory.
            unused = self.card.total_memory - self.runtime.memory_reserved(self.torch_device.index)
            return int(min(unused, psutil.virtual_memory().available))

    def kernels(self) -> Sequence[type[Op]]:
        triton = forked_kernels("triton.backends.intel", cure="the Triton of torch's XPU build")
        return [*ipex_kernels(), *triton, *TORCH_KERNELS]
