"""Quantised weights that are more than an integer code times one scale: GGUF's, MXFP4 and FP8.

A weight is `value(code) * scale + offset`. `QuantizedWeight.scales` holds each group's factors, as
the checkpoint has them:

    q5_0, mxfp4, fp8   the scale. MXFP4's is a byte of exponent, with a bias of 127
    q4_1, q5_1         the scale and the offset
    q4_k, q5_k         a scale and an offset, then a multiplier of each for every 32 codes
    q6_k               a scale, then a multiplier for every 16 codes

Several factors take a third dimension of float16, which holds the integer multipliers exactly.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

EncodingName = Literal["q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "mxfp4", "fp8"]

E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NUM_MULTIPLIERS = 16


class Encoding(NamedTuple):
    bits: Literal[4, 5, 6, 8]
    group_size: int | None
    """None if it may be any that an integer scheme may have."""
    values: Literal["centred", "offset", "e2m1", "e4m3"]
    """A code is an integer less the middle one, an integer beside an offset, or a float."""
    subgroup_size: int | None = None
    """The codes that share a multiplier, if there are multipliers."""

    @property
    def num_floats(self) -> int:
        """A group's factors, not counting its multipliers."""
        return 2 if self.values == "offset" else 1

    @property
    def num_factors(self) -> int:
        return self.num_floats + (NUM_MULTIPLIERS if self.subgroup_size else 0)

    def decode(self, codes: Tensor) -> Tensor:
        if self.values == "e2m1":
            table = torch.tensor(E2M1_VALUES, device=codes.device)
            return torch.cat([table, -table])[codes.int()]
        if self.values == "e4m3":
            # Not every device has the type. The bits move into a float16, whose bias is larger.
            halves = codes.view(torch.int8).short() << 7 & ~0x4000
            return halves.view(torch.float16).float() * 256
        return codes.float() - (1 << self.bits - 1 if self.values == "centred" else 0)

    def scales_and_offsets(self, factors: Tensor) -> tuple[Tensor, Tensor | None]:
        """Float32 [rows, groups], or [rows, subgroups] if there are multipliers."""
        if self.values == "e2m1":
            return (factors.int() << 23).view(torch.float32), None
        if self.num_factors == 1:
            return factors.float(), None
        floats = factors[..., : self.num_floats].float()
        if self.subgroup_size:
            multipliers = factors[..., self.num_floats :].unflatten(-1, (-1, self.num_floats))
            floats = (floats[:, :, None] * multipliers).flatten(1, 2)
        return floats[..., 0], floats[..., 1] if self.values == "offset" else None


ENCODINGS: dict[str, Encoding] = {
    "q4_1": Encoding(4, 32, "offset"),
    "q5_0": Encoding(5, 32, "centred"),
    "q5_1": Encoding(5, 32, "offset"),
    "q4_k": Encoding(4, 256, "offset", subgroup_size=32),
    "q5_k": Encoding(5, 256, "offset", subgroup_size=32),
    "q6_k": Encoding(6, 256, "centred", subgroup_size=16),
    "mxfp4": Encoding(4, 32, "e2m1"),
    "fp8": Encoding(8, None, "e4m3"),
}
