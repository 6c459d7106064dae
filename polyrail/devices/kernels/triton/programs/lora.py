import triton
import triton.language as tl


@triton.jit
def shrink(
    x: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    low_rank: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.constexpr,
    max_rank: tl.constexpr,
    tile_ranks: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, projections, tiles of ranks. Multiplies a token by its adapter's A."""
    token, part, parts = tl.program_id(0).to(index), tl.program_id(1), tl.num_programs(1)
    slot = tl.load(slots + token)
    entry = table + 2 * (tl.maximum(slot, 0) * parts + part)
    offset, rank = tl.load(entry).to(index), tl.where(slot < 0, 0, tl.load(entry + 1))
    row = tl.program_id(2) * tile_ranks + tl.arange(0, tile_ranks)
    sums = tl.full([tile_ranks, tile], 0, tl.float32)
    for first in range(0, inputs, tile):
        along = (first + tl.arange(0, tile))[None, :]
        values = tl.load(x + token * x_stride + along, along < inputs, 0.0)
        is_real = (row[:, None] < rank) & (along < inputs)
        factors = tl.load(weights + offset + row[:, None] * inputs + along, is_real, 0.0)
        sums += values.to(tl.float32) * factors.to(tl.float32)
    tl.store(low_rank + (token * parts + part) * max_rank + row, tl.sum(sums, 1), row < max_rank)


@triton.jit
def expand(
    y: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    low_rank: tl.tensor,
    out: tl.tensor,
    y_stride: tl.tensor,
    out_stride: tl.tensor,
    part: tl.constexpr,
    parts: tl.constexpr,
    start: tl.constexpr,
    width: tl.constexpr,
    inputs: tl.constexpr,
    max_rank: tl.constexpr,
    tile_ranks: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of one projection's outputs. Multiplies by B, and adds `y`."""
    token, column = tl.program_id(0).to(index), tl.program_id(1) * tile + tl.arange(0, tile)
    slot = tl.load(slots + token)
    entry = table + 2 * (tl.maximum(slot, 0) * parts + part)
    offset, rank = tl.load(entry).to(index), tl.where(slot < 0, 0, tl.load(entry + 1))
    b, shrunk = weights + offset + rank * inputs, low_rank + (token * parts + part) * max_rank
    sums = tl.full([tile_ranks, tile], 0, tl.float32)
    for first in range(0, max_rank, tile_ranks):
        row = (first + tl.arange(0, tile_ranks))[:, None]
        is_real = (row < rank) & (column[None, :] < width)
        factors = tl.load(b + row * width + column[None, :], is_real, 0.0)
        sums += tl.load(shrunk + row, row < rank, 0.0) * factors.to(tl.float32)
    before = tl.load(y + token * y_stride + start + column, column < width).to(tl.float32)
    tl.store(out + token * out_stride + start + column, before + tl.sum(sums, 0), column < width)
