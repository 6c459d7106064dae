"""Puts encoded weights in the packed layout, which has only 4 or 8 bits and one level of scales.

The values do not change. GGUF's types take more memory this way than in their files.
"""

import torch

from polyrail.devices.kernels import packed_layout
from polyrail.ops import Packed, Quantization, QuantizedWeight
from polyrail.ops.encodings import ENCODINGS


def as_packed(of: Quantization) -> Quantization:
    """The scheme of the packed tensors. Any offsets take the place of zero points."""
    if (encoding := ENCODINGS.get(of.encoding or "")) is None:
        return of
    return Quantization(
        bits=4 if of.bits == 4 else 8,
        group_size=encoding.subgroup_size or of.group_size,
        symmetric=encoding.values != "offset",
        scale_dtype=torch.float32 if encoding.subgroup_size else of.scale_dtype,
    )


def pack(weight: QuantizedWeight, of: Quantization, dtype: torch.dtype) -> Packed:
    packed = as_packed(of)
    if (encoding := ENCODINGS.get(of.encoding or "")) and encoding.values in ("centred", "offset"):
        scales, offsets = encoding.scales_and_offsets(weight.scales)
        shift = packed.middle - of.middle if offsets is None else 0
        offsets = None if offsets is None else offsets.to(packed.scale_dtype)
        weight = QuantizedWeight(weight.codes + shift, scales.to(packed.scale_dtype), offsets)
    return packed_layout.pack(weight, packed, dtype)


def unpack(packed: Packed, of: Quantization) -> packed_layout.PackedWeight:
    return packed_layout.PackedWeight.of(packed, as_packed(of))


def layout(of: Quantization | None) -> dict[str, int | str | None]:
    """Returns the constants that a program needs to read the codes of a quantised weight."""
    if of is None:
        return {"bits": None, "group_size": None, "values": None}
    packed, encoding = as_packed(of), ENCODINGS.get(of.encoding or "")
    subgroup_size = encoding and encoding.subgroup_size
    return {
        "bits": packed.bits,
        "group_size": subgroup_size or packed_layout.in_whole_runs(of.group_size),
        "values": encoding.values if encoding else "centred",
    }
