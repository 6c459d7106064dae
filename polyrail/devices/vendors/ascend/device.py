from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from polyrail.devices import Accelerator, Claim, Probe
from polyrail.devices.accelerator import TORCH_KERNELS
from polyrail.devices.vendors.ascend.attention import BLOCK_SIZE, MASK_SIZE, Attention
from polyrail.devices.vendors.ascend.experts import Experts
from polyrail.devices.vendors.ascend.probe import probe
from polyrail.devices.vendors.ascend.quantized import QuantizedExperts, QuantizedLinear
from polyrail.devices.vendors.ascend.rowwise import Activation, ExactGelu, Norm, Rope
from polyrail.devices.vendors.ascend.sampling import Sample
from polyrail.devices.vendors.ascend.vendor import A2_AND_A3, chip_name
from polyrail.ops import Op


class Ascend(Accelerator):
    name = "ascend"
    contract_version = 1
    visibility = "ASCEND_RT_VISIBLE_DEVICES"
    torch_type = "npu"
    graph_class = "NPUGraph"
    collective_backend = "hccl"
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
        if self.chip not in A2_AND_A3:
            self.recorder = None
        if self.recorder is not None:
            # Each graph uses one of a card's 2048 streams, and each batch size needs a graph for
            # every layer. This granularity leaves ten batch sizes up to 256.
            self.recorder.granularity = 64

    def kernels(self) -> Sequence[type[Op]]:
        products = Experts, QuantizedLinear, QuantizedExperts
        return (Attention, *products, Norm, Activation, ExactGelu, Rope, Sample, *TORCH_KERNELS)

    @cached_property
    def causal_mask(self) -> Tensor:
        """The one tile from which the attention op builds a causal mask of any size."""
        hidden = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device="cpu").triu(1)
        return self.stage(hidden).to(self.torch_device, non_blocking=True)
