"""Quantises one block whose junctions have seen the calibration text."""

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
"""From a parameter's name in the block and its values, to the nearest that a checkpoint holds."""


def fold_scales(
    scale_groups: list[ScaleGroup], group_size: int, storable: Storable
) -> list[Sensitivity]:
    """Changes the block's parameters and not its output. Gives each junction's new inputs."""
    inputs = []
    # In order: a junction's readers are searched before the next junction rescales their rows.
    for group in scale_groups:
        before = group.gram.sensitivity()
        del group.gram
        scales = best_scales(group.matrix(), before.costs, group.channels, group_size)
        if group.norm is not None:
            # The readers undo just what the 16-bit norm will do, so its rounding costs nothing.
            norm = group.writers[0]
            scales = (norm / storable(group.norm, norm / scales)).nan_to_num(0, 0, 0)
            scales = scales.where(scales > 0, 1)
        group.fold(scales)
        inputs.append(before.divided(scales[group.channels]))
    return inputs


def round_readers(
    scale_groups: list[ScaleGroup], inputs: list[Sensitivity], group_size: int
) -> dict[str, QuantizedWeight]:
    """By parameter name, on the host."""
    pieces = defaultdict(list)
    for group, its_inputs in zip(scale_groups, inputs, strict=True):
        rounded = round_matrix(group.matrix(), its_inputs, group_size)
        rows = [len(view) for _, view in group.readers]
        split = (tensor.cpu().split(rows) for tensor in rounded if tensor is not None)
        for (name, _), *piece in zip(group.readers, *split, strict=True):
            pieces[name].append(piece)
    return {
        name: QuantizedWeight(*map(torch.cat, zip(*runs, strict=True)))
        for name, runs in pieces.items()
    }
