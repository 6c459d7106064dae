"""Dequantises a tile of weights that have the layout of `packed_layout.py`.

Converting integers to floats is slow. So a code is placed in the mantissa of a float whose lowest
bit is worth 1, and so is its zero point. Their difference is then exact.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels import packed_layout

WORDS_IN_PIECE = tl.constexpr(packed_layout.WORDS_IN_PIECE)
BOTH_HALVES = tl.constexpr(0x10001)

# ((pair & mask | unit) - centre) * scale. Before Hopper, bfloat16 has no arithmetic but an FMA.
PTX = """{
    .reg .b32 pair, scales, minus_ones, minus_zeros;
    mov.b32 scales, {$6, $6};
    mov.b32 minus_ones, MINUS_ONES;
    mov.b32 minus_zeros, 0x80008000;
    lop3.b32 pair, $2, $3, $4, 0xea;
    fma.rn.TYPE pair, $5, minus_ones, pair;
    fma.rn.TYPE pair, pair, scales, minus_zeros;
    mov.b32 {$0, $1}, pair;
}"""
BFLOAT16_PTX = tl.constexpr(PTX.replace("TYPE", "bf16x2").replace("MINUS_ONES", "0xbf80bf80"))
FLOAT16_PTX = tl.constexpr(PTX.replace("TYPE", "f16x2").replace("MINUS_ONES", "0xbc00bc00"))


@triton.jit
def in_bounds(
    rows: tl.tensor, column: tl.tensor, columns: tl.constexpr, is_ragged: tl.constexpr
) -> tl.tensor:
    """Adds the columns to a tile's mask of rows, but only if the last tile is not whole."""
    if is_ragged:
        rows = rows & (column < columns)
    return rows


@triton.jit
def dequantized(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    dtype: tl.constexpr,
    depth: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    values: tl.constexpr,
    packed_math: tl.constexpr,
    tile_depth: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, tile_depth] weights, from the column `first` on, which must start a tile.

    With `packed_math`, which is for NVIDIA's cards, the arithmetic is in `dtype` and takes two
    weights at once. Every tensor here is made from loads and constants alone: only then does
    Triton load the words straight into the threads that the matmul needs them in.
    """
    rows: tl.constexpr = row.shape[0]
    in_row: tl.constexpr = (depth + 31) // 32 * bits
    in_tile: tl.constexpr = tile_depth * bits // 32
    word = (first // tile_depth * in_tile + tl.arange(0, in_tile))[None, :]
    is_ragged: tl.constexpr = depth % tile_depth != 0
    inside = in_bounds(exists[:, None], word, in_row, is_ragged)
    stored = tl.load(words + row[:, None] * in_row + word, inside, 0)

    pieces: tl.constexpr = in_tile // WORDS_IN_PIECE
    groups: tl.constexpr = (depth + group_size - 1) // group_size
    group = ((first + tl.arange(0, pieces) * (tile_depth // pieces)) // group_size)[None, :]
    place = row[:, None] * groups + group
    inside = in_bounds(exists[:, None], group, groups, is_ragged)
    scale = tl.load(scales + place, inside, 0)[:, :, None, None]
    zero = None if zeros is None else tl.load(zeros + place, inside, 0)[:, :, None, None]

    pairs = _pairs(tl.reshape(stored, [rows, pieces, WORDS_IN_PIECE]), bits)
    if packed_math:
        weights = _in_16_bits(pairs, scale.to(dtype), zero, bits)
    elif values == "centred":
        weights = _in_float32(pairs, scale.to(tl.float32), zero, bits).to(dtype)
    else:
        low = _decoded(pairs & (2**bits - 1), scale, zero, values)
        high = _decoded(pairs >> 16 & (2**bits - 1), scale, zero, values)
        weights = tl.join(low, high).to(dtype)
    return tl.reshape(tl.permute(weights, 0, 1, 3, 2, 4), [rows, tile_depth])


@triton.jit
def _pairs(words: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Adds an axis for each word's pairs of codes, shifted to the low bits of its two halves."""
    # Unlike a broadcast, a join leaves all of a word's codes in the thread that holds the word.
    pairs = tl.join(words, words >> 8)
    if bits == 4:
        pairs = tl.join(pairs, pairs >> 4)
    return tl.reshape(pairs, [words.shape[0], words.shape[1], WORDS_IN_PIECE, 16 // bits])


@triton.jit
def _in_float32(
    pairs: tl.tensor, scale: tl.tensor, zero: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    unit: tl.constexpr = 0x4B000000  # 2**23
    first = (pairs & (2**bits - 1) | unit).to(tl.float32, bitcast=True)
    second = (pairs >> 16 & (2**bits - 1) | unit).to(tl.float32, bitcast=True)
    if zero is None:
        centre = 2.0**23 + 2 ** (bits - 1)
    else:
        centre = (zero.to(tl.int32) | unit).to(tl.float32, bitcast=True)
    return tl.join((first - centre) * scale, (second - centre) * scale)


@triton.jit
def _decoded(
    code: tl.tensor, scale: tl.tensor, offset: tl.tensor, values: tl.constexpr
) -> tl.tensor:
    """As `ops/encodings.py`. A small float's bits go into a float16, which has a larger bias.

    That works on cards without FP8, and keeps subnormal values.
    """
    if values == "offset":
        weight = code.to(tl.float32) * scale.to(tl.float32) + offset.to(tl.float32)
    elif values == "e2m1":
        half = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
        power = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        weight = half.to(tl.float32) * 2.0**14 * power
    else:
        half = ((code & 128) << 8 | (code & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        weight = half.to(tl.float32) * 2.0**8 * scale
    return weight


@triton.jit
def _in_16_bits(
    pairs: tl.tensor, scale: tl.tensor, zero: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    """Three instructions for a pair. Written in Triton's own operations, it took up to six."""
    is_bfloat16: tl.constexpr = scale.dtype == tl.bfloat16
    units: tl.constexpr = (0x4300 if is_bfloat16 else 0x6400) * BOTH_HALVES  # 128, or 1024
    if zero is None:
        centres = tl.full(pairs.shape, units + 2 ** (bits - 1) * BOTH_HALVES, tl.int32)
    else:
        centres = zero.to(tl.int32) * BOTH_HALVES + units
    masks = tl.full(pairs.shape, (2**bits - 1) * BOTH_HALVES, tl.int32)
    first, second = tl.inline_asm_elementwise(
        BFLOAT16_PTX if is_bfloat16 else FLOAT16_PTX,
        "=h,=h,r,r,r,r,h",
        [pairs, masks, tl.full(pairs.shape, units, tl.int32), centres, scale],
        (scale.dtype, scale.dtype),
        is_pure=True,
        pack=1,
    )
    return tl.join(first, second)
