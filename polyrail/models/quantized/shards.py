"""Shards a quantised matrix so that every weight keeps its code, its scale and its zero point."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import Quantization, QuantizedWeight
from polyrail.ops.encodings import ENCODINGS

MIN_GROUP_SIZE = 32
CODES_PER_WORD = 8
"""The most codes that a checkpoint packs into one int32, along either dimension."""


def shard_quantization(whole: Quantization, inputs: range) -> Quantization | None:
    """The quantisation of a shard with the columns `inputs`, or None if there can be no such shard.

    If the shard starts inside a group, all of its groups become smaller.
    """
    size = whole.group_size
    if whole.reordered:
        return None
    if (encoding := ENCODINGS.get(whole.encoding or "")) and encoding.group_size:
        return None if inputs.start % size or inputs.stop % size else whole
    if inputs[0] // size == inputs[-1] // size:
        return replace(whole, group_size=len(inputs))
    size = math.gcd(size, inputs.start)
    return None if size % MIN_GROUP_SIZE else replace(whole, group_size=size)


def read_shard(
    read: Callable[[ShardSpec], QuantizedWeight],
    whole: Quantization,
    shard: ShardSpec,
    tile: tuple[int, int] = (CODES_PER_WORD, CODES_PER_WORD),
) -> QuantizedWeight:
    """Reads the whole tiles that cover a shard, and trims them to it.

    `read` returns the tiles' codes, and the scales and zero points of the groups that they touch.
    """
    tiles = shard.widened(*tile)
    codes, scales, zeros, order = read(tiles)
    if tiles.rows != shard.rows:
        rows = torch.searchsorted(tiles.row_numbers(), shard.row_numbers()).to(codes.device)
        codes, scales, zeros = codes[rows], scales[rows], None if zeros is None else zeros[rows]
    if len(inputs := shard.columns) < shard.whole[1]:
        part, size, first = shard_quantization(whole, inputs), whole.group_size, tiles.columns.start
        assert part is not None
        starts = torch.arange(inputs.start, inputs.stop, part.group_size, device=codes.device)
        groups = starts // size - first // size
        codes = codes[:, inputs.start - first : inputs.stop - first].contiguous()
        scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
    return QuantizedWeight(codes, scales, zeros, order)
