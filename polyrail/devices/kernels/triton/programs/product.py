"""One tile of `activation(x @ weights.T + bias)`, for float or quantised weights.

Float weights have no `scales`. Quantised ones have the layout of `packed_layout.py`, and are
dequantised on the chip a tile at a time.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.activation import activated


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    real: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    first_row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    depth: tl.constexpr,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """The grid's second axis picks a tile of `width`. The first three arguments are [rows, 1].

    The weights are `width` rows from `first_row` on, or if `gated` twice that, with gates first.
    Only their columns from `begin` to `end` are used. Those bounds must not cut a tile.
    """
    tile_rows: tl.constexpr = real.shape[0]
    column = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    row, exists = first_row + column, column < width
    # Interleave the gate rows with the up rows, so that one matmul computes both.
    if gated:
        both = tl.arange(0, 2 * tile_width)
        pair = tl.program_id(1) * tile_width + both // 2
        row, exists = first_row + pair + both % 2 * width, pair < width

    y = tl.full([tile_rows, row.shape[0]], 0, tl.float32)
    if scales is not None:
        scale, zero = of_words(
            scales, zeros, row, exists, begin, depth, bits, group_size, tile_depth
        )
    for first in range(begin, end, tile_depth):
        along = first + tl.arange(0, tile_depth)
        inputs = tl.load(x_rows + along[None, :], real & (along[None, :] < depth), 0.0)
        if scales is None:
            inside = (along[:, None] < depth) & exists[None, :]
            factors = tl.load(weights + row[None, :] * depth + along[:, None], inside, 0.0)
        else:
            # Triton pipelines only loads of 32 bits or more, so the scales and zeros are prefetched
            # by hand.
            upcoming = of_words(
                scales, zeros, row, exists, first + tile_depth, depth, bits, group_size, tile_depth
            )
            values = expanded(weights, scale, zero, row, exists, first, depth, bits, tile_depth)
            factors = tl.trans(values.to(inputs.dtype))
            scale, zero = upcoming
        y = tl.dot(inputs.to(factors.dtype), factors, y, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + row, exists, 0.0).to(tl.float32)[None, :]
    if gated:
        gate, up = tl.split(tl.reshape(y, [tile_rows, tile_width, 2]))
        y = activated(gate, kind) * up
    elif kind is not None:
        y = activated(y, kind)
    tl.store(out_rows + column[None, :], y, real & (column[None, :] < width))


@triton.jit
def of_words(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    depth: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    tile_depth: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero of each word in a tile that starts at the column `first`."""
    groups: tl.constexpr = (depth + group_size - 1) // group_size
    group = ((first + tl.arange(0, tile_depth * bits // 32) * (32 // bits)) // group_size)[None, :]
    place, inside = row[:, None] * groups + group, exists[:, None] & (group < groups)
    if zeros is None:
        zero = tl.full(place.shape, 2 ** (bits - 1), tl.uint8)
    else:
        zero = tl.load(zeros + place, inside, 0)
    return tl.load(scales + place, inside, 0.0), zero


@triton.jit
def expanded(
    words: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    depth: tl.constexpr,
    bits: tl.constexpr,
    tile_depth: tl.constexpr,
) -> tl.tensor:
    """Dequantises the tile that starts at the column `first`, to float32 [rows, tile_depth]."""
    in_row: tl.constexpr = (depth + 31) // 32 * bits
    in_tile: tl.constexpr = tile_depth * bits // 32
    word = (first // tile_depth * in_tile + tl.arange(0, in_tile))[None, :]
    codes = tl.load(words + row[:, None] * in_row + word, exists[:, None] & (word < in_row), 0)

    # Unlike a broadcast, a join leaves all of a word's codes in the thread that holds the word.
    codes = tl.join(codes, codes >> 16)
    codes = tl.join(codes, codes >> 8)
    if bits == 4:
        codes = tl.join(codes, codes >> 4)
    codes = tl.reshape(codes & (2**bits - 1), [row.shape[0], in_tile, 32 // bits])

    centred = _offset_float(codes) - _offset_float(zero.to(tl.int32))[:, :, None]
    return tl.reshape(centred * scale.to(tl.float32)[:, :, None], [row.shape[0], tile_depth])


@triton.jit
def _offset_float(code: tl.tensor) -> tl.tensor:
    """Returns 2**23 + code as a float. Setting bits is several times faster than converting."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True)
