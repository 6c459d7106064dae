"""Enflame cards, through `torch_gcu`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices import TORCH_KERNELS, Accelerator, Device, Probe, hookimpl
from polyrail.devices.probing import package_version, probe_package
from polyrail.devices.vendors.triton_forks import forked_kernels


class HostSample(ops.Sample):
    """Samples on the host, because the card's sort and cumsum can abort on a whole vocabulary."""

    capturable = False

    @property
    def provider(self) -> str:
        return "host"

    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        settings = settings.cpu()
        if settings[:, 0].any():
            return super().__call__(logits.cpu(), settings).to(logits.device)
        # Greedy rows need no sort or cumsum, so their logits stay on the card.
        best, tokens = logits.max(-1)
        return tokens.int().masked_fill(~best.isfinite(), ops.NO_TOKEN)


class Gcu(Accelerator):
    name = "gcu"
    contract_version = 1
    visibility = "TOPS_VISIBLE_DEVICES"

    torch_type = "gcu"
    graph_class = "GCUGraph"
    block_size = 64
    collective_backend = "eccl"

    @classmethod
    def probe(cls) -> Probe:
        cure = f"Enflame's TopsRider, and its torch_gcu for torch {torch.__version__}"
        return probe_package("torch_gcu", cls.torch_type, cure, "Enflame's driver", cls.visibility)

    def identity(self) -> dict[str, str]:
        return super().identity() | {"torch_gcu": package_version("torch_gcu")}

    def kernels(self) -> Sequence[type[ops.Op]]:
        triton = forked_kernels(
            "triton.backends.enflame",
            "triton_gcu.triton",
            cure="Enflame's triton_gcu",
            wide_indices=False,  # its compiler rejects 64-bit types
        )
        return [*triton, HostSample, *TORCH_KERNELS]


@hookimpl
def polyrail_device() -> type[Device]:
    return Gcu
