"""Moore Threads GPUs, through `torch_musa`."""

from collections.abc import Sequence

import torch

from polyrail.devices import TORCH_KERNELS, Accelerator, Claim, Device, Probe, hookimpl
from polyrail.devices.probing import package_version, probe_package
from polyrail.devices.vendors.triton_forks import forked_kernels
from polyrail.ops import Op


class Moore(Accelerator):
    name = "moore"
    contract_version = 1
    visibility = "MUSA_VISIBLE_DEVICES"

    torch_type = "musa"
    graph_class = "MUSAGraph"
    collective_backend = "mccl"
    captures_collectives = True

    @classmethod
    def probe(cls) -> Probe:
        cure, driver = "Moore Threads' MUSA SDK, and its torch and torch_musa", "the MUSA driver"
        return probe_package("torch_musa", cls.torch_type, cure, driver, cls.visibility)

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        card = self.runtime.get_device_properties(self.torch_device.index)
        if (card.major, card.minor) < (2, 2):  # `is_bf16_supported` counts emulation too
            self.dtypes = (torch.float16, torch.float32)

    def identity(self) -> dict[str, str]:
        toolkit = str(getattr(torch.version, "musa", "unknown"))
        return super().identity() | {"torch_musa": package_version("torch_musa"), "musa": toolkit}

    def kernels(self) -> Sequence[type[Op]]:
        backends = "triton.backends.mtgpu", "triton.backends.mthreads"  # the second is FlagTree's
        return [*forked_kernels(*backends, cure="Moore Threads' Triton"), *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Moore
