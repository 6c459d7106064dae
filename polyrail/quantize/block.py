"""Quantises one block from the statistics that its scale groups have collected."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from polyrail.ops import QuantizedWeight
from polyrail.quantize.gram import Sensitivity
from polyrail.quantize.rounding import round_matrix
from polyrail.quantize.scale_groups import ScaleGroup
from polyrail.quantize.scales import best_scales

Storable = Callable[[str, Tensor], Tensor]
"""Takes a parameter's name in the block and its values, and rounds them as saving would."""


def fold_scales(
    scale_groups: list[ScaleGroup], group_size: int, storable: Storable
) -> list[Sensitivity]:
    """Folds AWQ's scales into the block's parameters, which leaves its output unchanged.

    Returns the sensitivity of each scale group's rescaled inputs.
    """
    inputs = []
    # The order matters: a group's scales are found before the next group rescales its readers.
    for scale_group in scale_groups:
        before = scale_group.gram.sensitivity()
        del scale_group.gram
        scales = best_scales(scale_group.matrix(), before.costs, scale_group.channels, group_size)
        if scale_group.norm is not None:
            # The scales are adjusted to the norm's weight as stored, which cancels its rounding.
            norm = scale_group.writers[0]
            scales = (norm / storable(scale_group.norm, norm / scales)).nan_to_num(0, 0, 0)
            scales = scales.where(scales > 0, 1)
        scale_group.fold(scales)
        inputs.append(before.divided(scales[scale_group.channels]))
    return inputs


def round_readers(
    scale_groups: list[ScaleGroup], inputs: list[Sensitivity], group_size: int
) -> dict[str, QuantizedWeight]:
    """Returns the quantised matrices by parameter name, on the host."""
    pieces = defaultdict(list)
    for scale_group, its_inputs in zip(scale_groups, inputs, strict=True):
        rounded = round_matrix(scale_group.matrix(), its_inputs, group_size)
        rows = [len(view) for _, view in scale_group.readers]
        split = (tensor.cpu().split(rows) for tensor in rounded if tensor is not None)
        for (name, _), *piece in zip(scale_group.readers, *split, strict=True):
            pieces[name].append(piece)
    return {
        name: QuantizedWeight(*map(torch.cat, zip(*runs, strict=True)))
        for name, runs in pieces.items()
    }
