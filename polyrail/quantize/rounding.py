"""Rounds a matrix to 4 bits so that its outputs, rather than its weights, change least."""

from itertools import product

import torch
from torch import Tensor

from polyrail.ops import QuantizedWeight
from polyrail.quantize.gram import Sensitivity

TOP_CODE = 15
CLIP_RATIOS = (1.0, 0.92, 0.84)
"""The fractions of a group's minimum and of its maximum at which clipping is tried."""
LEAST_STEP = 2.0**-24
"""float16's smallest number."""
CLIPPED_AT_ONCE = {"cpu": 1 << 18}
ROWS_AT_ONCE = 8192
COLUMNS_AT_ONCE = 64


def round_matrix(weight: Tensor, inputs: Sensitivity, group_size: int) -> QuantizedWeight:
    pieces = []
    for rows in weight.split(ROWS_AT_ONCE):
        steps, zeros = grids(rows, inputs.costs, group_size)
        codes = _codes(rows, steps, zeros, inputs, group_size)
        pieces.append((codes, steps.half(), zeros.to(torch.uint8)))
    return QuantizedWeight(*map(torch.cat, zip(*pieces, strict=True)))


def grids(weight: Tensor, costs: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's step and zero, [rows, groups], with the clipping that costs least."""
    at_once = max(1, CLIPPED_AT_ONCE.get(weight.device.type, weight.numel()) // weight.shape[1])
    found = [
        _best_grids(rows.unflatten(1, (-1, group_size)), costs.view(-1, group_size))
        for rows in weight.split(at_once)
    ]
    steps, zeros = torch.cat(found, dim=1).squeeze(3)
    return steps, zeros


def _best_grids(groups: Tensor, costs: Tensor) -> Tensor:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    best, least = low.new_zeros(2, *low.shape), torch.full_like(low, torch.inf)
    for below, above in product(CLIP_RATIOS, repeat=2):
        # Rounded to float16 now, so that the codes are chosen for the step that is stored.
        step = ((high * above - low * below) / TOP_CODE).clamp(min=LEAST_STEP).half().float()
        zero = (-low * below / step).round().clamp(0, TOP_CODE)
        exact = torch.addcmul(zero, groups, 1 / step)
        misses = exact.round().clamp_(0, TOP_CODE).sub_(exact)
        error = misses.square_().mul_(costs).sum(2, keepdim=True) * step.square()
        best = torch.where(error >= least, best, torch.stack([step, zero]))
        least = torch.minimum(error, least)
    return best


def _codes(
    weight: Tensor, steps: Tensor, zeros: Tensor, inputs: Sensitivity, group_size: int
) -> Tensor:
    """Rounds the strongest input's column first. Later columns compensate for earlier errors.

    This is GPTQ's rule. The groups keep their places and grids, so the format does not change.
    """
    order, factor = inputs.order, inputs.factor
    columns, steps, zeros = weight.T[order], steps.T.contiguous(), zeros.T.contiguous()
    errors, codes = torch.empty_like(columns), torch.empty_like(columns)
    groups = (order // group_size).tolist()
    for start in reversed(range(0, len(columns), COLUMNS_AT_ONCE)):
        end = min(start + COLUMNS_AT_ONCE, len(columns))
        carried = (factor[start:, start:end] / factor.diagonal()[start:end]).T.contiguous()
        targets = torch.addmm(columns[start:end], carried[:, end - start :], errors[end:])
        for at in reversed(range(start, end)):
            here, step, zero = at - start, steps[groups[at]], zeros[groups[at]]
            nearby = carried[here, here + 1 : end - start]
            target = torch.addmv(targets[here], errors[at + 1 : end].T, nearby)
            code = torch.addcdiv(zero, target, step, out=codes[at]).round_().clamp_(0, TOP_CODE)
            torch.addcmul(columns[at], zero - code, step, out=errors[at])
    return codes.short()[order.argsort()].T.to(torch.uint8).contiguous()
