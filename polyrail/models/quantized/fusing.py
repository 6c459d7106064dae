"""Fuses a checkpoint's quantised matrices, such as q, k and v, without dequantising them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import torch

from polyrail.models.quantized.format import Matrix
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.weight_names import Part
from polyrail.ops import QuantizedWeight


def fused(parts: Sequence[Part], matrices: Sequence[Matrix | None]) -> Matrix | None:
    """Returns None unless all parts are quantised alike, and loading at most reorders rows."""
    first, *others = matrices
    if first is None or not all(other and _alike(first, other) for other in others):
        return None
    if not all(part.stored_shard(ShardSpec.all_of(part.shape)) for part in parts):
        return None
    shape = sum(part.shape[0] for part in parts), first.shape[1]
    read = partial(_read, parts, list(filter(None, matrices)))
    return Matrix(shape, first.quantization, first.order, read)


def _alike(one: Matrix, other: Matrix) -> bool:
    if one.quantization != other.quantization:
        return False
    return one.order is None or other.order is None or torch.equal(one.order, other.order)


def _read(parts: Sequence[Part], matrices: Sequence[Matrix], shard: ShardSpec) -> QuantizedWeight:
    part_shards = shard.among(part.shape[0] for part in parts)
    stored = filter(None, map(Part.stored_shard, parts, part_shards))
    weights = (matrix.read(part_shard) for matrix, part_shard in zip(matrices, stored, strict=True))
    if len(matrices) == 1:
        return QuantizedWeight._make(x if x is None else x.contiguous() for x in next(weights))
    return _stacked(weights, shard.shape[0])


def _stacked(weights: Iterator[QuantizedWeight], rows: int) -> QuantizedWeight:
    """Copies one weight at a time: each may keep a file open, and there can be hundreds."""
    codes, scales, zeros, order = first = next(weights)
    codes, scales = codes.new_empty(rows, codes.shape[1]), scales.new_empty(rows, *scales.shape[1:])
    zeros = None if zeros is None else zeros.new_empty(scales.shape)
    top = 0
    for weight in chain([first], weights):
        run = slice(top, top := top + len(weight.codes))
        codes[run], scales[run] = weight.codes, weight.scales
        if zeros is not None and weight.zeros is not None:
            zeros[run] = weight.zeros
    return QuantizedWeight(codes, scales, zeros, order)
