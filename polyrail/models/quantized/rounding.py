"""Round-to-nearest quantisation at load, which needs no calibration data."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops import Quantization, QuantizedWeight

GROUP_SIZES = {4: 32, 8: 128}
HOST_CHUNK, DEVICE_CHUNK = 1 << 18, 1 << 24
"""How many weights are rounded at once: few to fit a CPU's cache, many to save kernel launches."""
PEAK_CODES = (7.0, 7.6, 8.2, 8.8)
"""The 4-bit codes, before rounding and clipping, that are tried for a group's largest weight."""


def scheme(bits: Literal[4, 8], inputs: int) -> Quantization:
    return Quantization(bits=bits, group_size=min(GROUP_SIZES[bits], inputs), symmetric=True)


def rounded(
    pieces: Iterable[Tensor], shape: torch.Size, to: Quantization, on: torch.device
) -> QuantizedWeight:
    """Quantises a matrix symmetrically. `pieces` yields it some rows at a time."""
    rows, inputs = shape
    codes = torch.empty(rows, inputs, dtype=torch.uint8, device=on)
    scales = torch.empty(rows, to.groups(inputs), dtype=to.scale_dtype, device=on)
    at_once = max(1, (HOST_CHUNK if on.type == "cpu" else DEVICE_CHUNK) // inputs)
    done = 0
    for chunk in (chunk for piece in pieces for chunk in piece.split(at_once)):
        here = slice(done, done := done + len(chunk))
        codes[here], scales[here] = _round(chunk.to(on).float(), to)
    return QuantizedWeight(codes, scales)


def _round(rows: Tensor, to: Quantization) -> tuple[Tensor, Tensor]:
    count, inputs = rows.shape
    if short := -inputs % to.group_size:
        rows = functional.pad(rows, (0, short))
    groups = rows.reshape(-1, to.group_size)
    scales = (_searched_scales if to.bits == 4 else _covering_scales)(groups).to(to.scale_dtype)
    steps = _nearest(groups * _inverse(scales.float())[:, None], to.middle)
    # torch converts floats to uint8 one at a time, but to int16 a vector at a time.
    codes = steps.add_(to.middle).short()
    return codes.view(count, -1)[:, :inputs], scales.view(count, -1)


def _covering_scales(groups: Tensor) -> Tensor:
    """For 8 bits. A tiny scale is raised, since float16 would round it far down, or to 0."""
    scales = groups.abs().amax(1) / 127
    return torch.where(scales < torch.finfo(torch.float16).tiny, scales + 2.0**-25, scales)


def _searched_scales(groups: Tensor) -> Tensor:
    """Tries a few 4-bit roundings of each group, and scales the one of best cosine similarity.

    Codes run from -8 to 7, so the scale's sign is chosen to make the largest weight negative.
    """
    columns = groups.T.contiguous()  # Sums across rows are much faster than along short ones.
    low, high = columns.amin(0), columns.amax(0)
    peak = torch.where(high > -low, high, low)
    relative = columns * _inverse(peak)
    best_overlap, best_fit = torch.zeros_like(peak), torch.zeros_like(peak)
    for code in PEAK_CODES:
        steps = _nearest(relative * -code, 8)
        overlap = (steps * relative).sum(0)
        fit = overlap.square() / steps.square_().sum(0).clamp_(min=1)
        best_overlap = torch.where(fit > best_fit, overlap, best_overlap)
        best_fit = torch.maximum(fit, best_fit)
    # The least-squares scale would shrink every group a little, which costs a model more.
    return peak * relative.square_().sum(0) * _inverse(best_overlap)


def _nearest(steps: Tensor, middle: int) -> Tensor:
    return steps.round_().clamp_(-middle, middle - 1)


def _inverse(values: Tensor) -> Tensor:
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)
