import logging
import os
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices import Accelerator, Claim, Probe
from polyrail.devices.accelerator import TORCH_KERNELS, ServedByTorch
from polyrail.devices.probing import package_version
from polyrail.devices.vendors.ascend.attention import (
    BLOCK_SIZE,
    MASK_SIZE,
    Attention,
    DecodeAttention,
)
from polyrail.devices.vendors.ascend.experts import Experts
from polyrail.devices.vendors.ascend.probe import probe
from polyrail.devices.vendors.ascend.quantized import QuantizedExperts, QuantizedLinear
from polyrail.devices.vendors.ascend.rowwise import Activation, ExactGelu, Norm, Rope, WholeHeadRope
from polyrail.devices.vendors.ascend.vendor import chip_name

logger = logging.getLogger(__name__)

GRAPH_STREAMS = {"A2": 1800, "A3": 1800, "950": 500}
"""How many of a card's streams may go to graphs, each of which holds at least one.

An A2 or A3 has 2048. The 950's limit is not published, but its driver is known to hold four batch
sizes, which is about this many graphs for the deepest models.
"""
STREAMS_WITH_COLLECTIVES = 3
"""What a graph holds if it includes HCCL's calls."""


class Sample(ServedByTorch, ops.Sample):
    """The reference gets top-k and top-p from one sort.

    torch-npu's filter makes the same sort, and its `k` can neither pass 1024 nor be off for a row.
    """


class Ascend(Accelerator):
    name = "ascend"
    contract_version = 1
    visibility = "ASCEND_RT_VISIBLE_DEVICES"
    torch_type = "npu"
    graph_class = "NPUGraph"
    collective_backend = "hccl"
    captures_collectives = True
    block_size = BLOCK_SIZE

    @classmethod
    def probe(cls) -> Probe:
        return probe()

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim)
        # Older chips would otherwise compile each op anew for every shape.
        self.runtime.set_compile_mode(jit_compile=False)
        self.chip = chip_name(self.runtime.get_soc_version())
        if not self.runtime.is_bf16_supported():
            self.dtypes = (torch.float16, torch.float32)
        if self.chip not in GRAPH_STREAMS:
            self.recorder = None
        elif os.environ.get("TASK_QUEUE_ENABLE") == "2":
            logger.warning(
                "Graphs are off, because torch-npu cannot capture with TASK_QUEUE_ENABLE=2. "
                "Unset it to use them."
            )
            self.recorder = None
        if self.recorder is not None:
            # A rank that a launcher started may have peers on other hosts.
            has_peers = claim.ranks > 1 or claim.launched
            streams_each = STREAMS_WITH_COLLECTIVES if has_peers else 1
            self.max_graph_segments = GRAPH_STREAMS[self.chip] // streams_each
            # Each batch size needs a graph for every layer. This leaves ten sizes up to 256.
            self.recorder.granularity = 64

    def identity(self) -> dict[str, str]:
        versions = {"chip": self.chip, "torch_npu": package_version("torch_npu")}
        # Older releases lack the function. It gives an empty string for what it cannot find.
        if version_of := getattr(import_module("torch_npu").utils, "get_cann_version", None):
            versions |= {"cann": version_of("CANN"), "driver": version_of("DRIVER")}
        return super().identity() | versions

    def kernels(self) -> Sequence[type[ops.Op]]:
        products = Experts, QuantizedLinear, QuantizedExperts
        rowwise = Norm, Activation, ExactGelu, Rope, WholeHeadRope
        return (Attention, DecodeAttention, *products, *rowwise, Sample, *TORCH_KERNELS)

    @cached_property
    def causal_mask(self) -> Tensor:
        """The one tile from which the attention op builds a causal mask of any size."""
        hidden = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device="cpu").triu(1)
        return self.stage(hidden).to(self.torch_device, non_blocking=True)
