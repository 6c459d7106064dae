"""Quantises one block whose junctions have seen the calibration text."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from polyrail.ops import QuantizedWeight
from polyrail.quantize.gram import Sensitivity
from polyrail.quantize.rounding import round_matrix
from polyrail.quantize.scale_groups import Junction
from polyrail.quantize.scales import best_scales

Storable = Callable[[str, Tensor], Tensor]
"""From a parameter's name in the block and its values, to the nearest that a checkpoint holds."""


def fold_scales(
    junctions: list[Junction], group_size: int, storable: Storable
) -> list[Sensitivity]:
    """Changes the block's parameters and not its output. Gives each junction's new inputs."""
    inputs = []
    # In order: a junction's readers are searched before the next junction rescales their rows.
    for junction in junctions:
        before = junction.gram.sensitivity()
        del junction.gram
        scales = best_scales(junction.matrix(), before.costs, junction.channels, group_size)
        if junction.norm is not None:
            # The readers undo just what the 16-bit norm will do, so its rounding costs nothing.
            norm = junction.writers[0]
            scales = (norm / storable(junction.norm, norm / scales)).nan_to_num(0, 0, 0)
            scales = scales.where(scales > 0, 1)
        junction.fold(scales)
        inputs.append(before.divided(scales[junction.channels]))
    return inputs


def round_readers(
    junctions: list[Junction], inputs: list[Sensitivity], group_size: int
) -> dict[str, QuantizedWeight]:
    """By parameter name, on the host."""
    pieces = defaultdict(list)
    for junction, its_inputs in zip(junctions, inputs, strict=True):
        rounded = round_matrix(junction.matrix(), its_inputs, group_size)
        rows = [len(view) for _, view in junction.readers]
        split = (tensor.cpu().split(rows) for tensor in rounded if tensor is not None)
        for (name, _), *piece in zip(junction.readers, *split, strict=True):
            pieces[name].append(piece)
    return {
        name: QuantizedWeight(*map(torch.cat, zip(*runs, strict=True)))
        for name, runs in pieces.items()
    }
