import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.activation import activated
from polyrail.devices.kernels.triton.programs.product import expanded, multiply_tile, of_words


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
        split * steps // splits * tile_depth,
        (split + 1) * steps // splits * tile_depth,
        depth,
        width,
        kind,
        gated,
        bits,
        group_size,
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
        y *= _summed(sums, bias, token, width + column, inside, splits, stride)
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
    for split in range(splits):
        y += tl.load(sums + (split * tl.num_programs(0) + token) * stride + column, inside, 0.0)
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
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `depth`."""
    token, first = tl.program_id(0).to(index), tl.program_id(1) * tile
    row = tl.load(ids + token + tl.arange(0, 1)).to(index)
    scale, zero = of_words(scales, zeros, row, row < rows, first, depth, bits, group_size, tile)
    values = expanded(words, scale, zero, row, row < rows, first, depth, bits, tile)
    column = (first + tl.arange(0, tile))[None, :]
    inside = column < depth
    if order is not None:
        column = tl.load(order + column, inside, 0)
    tl.store(out + token * depth + column, values, inside)
