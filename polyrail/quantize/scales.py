"""The activation-aware step: how much to magnify each input's weights before they are rounded.

A magnified column is rounded more finely for its size, and coarsens the rest of its group.
"""

from itertools import product

import torch
from torch import Tensor

INPUT_POWERS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65)
WEIGHT_POWERS = (0.0, 0.4, 0.8)
WIDEST = 32.0
"""No scale is further from 1, so that what it is folded into stays within float16."""
SAMPLED_ROWS = 512


def best_scales(weight: Tensor, costs: Tensor, channels: Tensor, group_size: int) -> Tensor:
    """One scale for each channel, where `channels` gives each input's."""
    rows = weight[:: -(-len(weight) // SAMPLED_ROWS)]
    input_size, size = (_log_rms(squares, channels) for squares in (costs, weight.square().mean(0)))
    candidates = [
        (input_size * up - size * down).exp().clamp(1 / WIDEST, WIDEST)
        for up, down in product(INPUT_POWERS, WEIGHT_POWERS)
    ]
    errors = [_expected_error(rows, costs, scales[channels], group_size) for scales in candidates]
    return candidates[int(torch.stack(errors).argmin())]


def _log_rms(squares: Tensor, channels: Tensor) -> Tensor:
    """Each channel's log RMS, relative to that of the median channel."""
    totals = squares.new_zeros(int(channels.max()) + 1).index_add_(0, channels, squares)
    logs = totals.clamp(min=torch.finfo(totals.dtype).tiny).log() / 2
    return logs - logs.median()


def _expected_error(rows: Tensor, costs: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """The output's error, up to a constant factor. Rounding noise grows with a group's range."""
    groups = (rows * scales).unflatten(1, (-1, group_size))
    ranges: Tensor = groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)
    return ranges.square().sum(0).dot((costs / scales.square()).view(-1, group_size).sum(1))
