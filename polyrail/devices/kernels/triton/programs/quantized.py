import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.activation import activated, gated_value
from polyrail.devices.kernels.triton.programs.dequantize import dequantized
from polyrail.devices.kernels.triton.programs.product import multiply_tile

SPLITS_AT_ONCE = tl.constexpr(4)
"""The partial sums that a program loads together, so that it waits for them only once."""


@triton.jit(do_not_specialize=["tokens"])
def multiply_quantized(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    depth: tl.constexpr,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    values: tl.constexpr,
    packed_math: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, tiles of `width`, splits of `depth`. `out` is [splits, tokens, width].

    In this order, neighbours share cached weights.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    steps: tl.constexpr = (depth + tile_depth - 1) // tile_depth
    token = (tl.program_id(0).to(index) * tile_rows + tl.arange(0, tile_rows))[:, None]
    multiply_tile(
        x + token * x_stride,
        out + (split * tokens + token) * width,
        token < tokens,
        words,
        scales,
        zeros,
        bias,
        tl.full([], 0, index),
        split * steps // splits,
        (split + 1) * steps // splits - split * steps // splits,
        depth,
        width,
        kind,
        gated,
        bits,
        group_size,
        values,
        packed_math,
        tile_width,
        tile_depth,
    )


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `width`. Adds up the splits, then applies the bias and activation."""
    token = tl.program_id(0).to(index)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = column < width
    stride: tl.constexpr = 2 * width if gated else width
    y = _summed(sums, bias, token, column, inside, splits, stride)
    if kind is not None:
        y = activated(y, kind)
    if gated:
        y *= gated_value(_summed(sums, bias, token, width + column, inside, splits, stride), kind)
    tl.store(out + token * width + column, y, inside)


@triton.jit
def _summed(
    sums: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    splits: tl.tensor,
    stride: tl.constexpr,
) -> tl.tensor:
    y = tl.full(column.shape, 0, tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        for offset in tl.static_range(SPLITS_AT_ONCE):
            split = first + offset + tl.full(column.shape, 0, tl.int32)
            row = split * tl.num_programs(0) + token
            y += tl.load(sums + row * stride + column, inside & (split < splits), 0.0)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0).to(tl.float32)
    return y


@triton.jit
def look_up_quantized(
    ids: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    rows: tl.constexpr,
    depth: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    values: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `depth`."""
    token, first = tl.program_id(0).to(index), tl.program_id(1) * tile
    row = tl.load(ids + token + tl.arange(0, 1)).to(index)
    weights = dequantized(
        words,
        scales,
        zeros,
        row,
        row < rows,
        first,
        tl.float32,
        depth,
        bits,
        group_size,
        values,
        False,
        tile,
    )
    column = (first + tl.arange(0, tile))[None, :]
    inside = column < depth
    if order is not None:
        column = tl.load(order + column, inside, 0)
    tl.store(out + token * depth + column, weights, inside)
