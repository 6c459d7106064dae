import triton
import triton.language as tl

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
    """Grid: tiles of tokens, tiles of `width`. In this order, neighbours share cached weights."""
    token = (tl.program_id(0).to(index) * tile_rows + tl.arange(0, tile_rows))[:, None]
    multiply_tile(
        x + token * x_stride,
        out + token * width,
        token < tokens,
        words,
        scales,
        zeros,
        bias,
        tl.full([], 0, index),
        depth,
        width,
        kind,
        gated,
        bits,
        group_size,
        tile_width,
        tile_depth,
    )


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
