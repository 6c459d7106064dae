"""A mixture of experts whose routing never leaves the device.

A choice is one of a token's experts, and is numbered `token * chosen + rank`.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.product import multiply_tile


@triton.jit(do_not_specialize=["choices", "groups_stride"])
def group_by_expert(
    ids: tl.tensor,
    groups: tl.tensor,
    sizes: tl.tensor,
    choices: tl.tensor,
    groups_stride: tl.tensor,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: experts. Lists an expert's choices at the start of its row of `groups`."""
    expert = tl.program_id(0)
    group = groups + expert.to(index) * groups_stride
    size = 0
    for first in range(0, choices, tile):
        choice = first + tl.arange(0, tile)
        mine = tl.load(ids + choice, choice < choices, -1) == expert
        tl.store(group + size + tl.cumsum(mine.to(tl.int32), 0) - 1, choice, mine)
        size += tl.sum(mine.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["groups_stride"])
def multiply_groups(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    sizes: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    groups_stride: tl.tensor,
    experts: tl.constexpr,
    choices_in_row: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    values: tl.constexpr,
    packed_math: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of the groups, one group after another, and tiles of `width`.

    `out` is [choices, width], and each row of `x` is the input of `choices_in_row` choices. An
    expert's weights are [width, depth]. If `gated`, `width` rows of gate weights precede
    them.
    """
    expert, first_member = _locate(tl.program_id(0), sizes, experts, tile_experts, tile_rows)
    if expert >= experts:
        return

    expert = expert.to(index)
    member = (first_member + tl.arange(0, tile_rows))[:, None]
    real = member < tl.load(sizes + expert)
    choice = tl.load(groups + expert * groups_stride + member, real, 0).to(index)
    multiply_tile(
        x + choice // choices_in_row * x_stride,
        out + choice * width,
        real,
        weights,
        scales,
        zeros,
        bias,
        expert * (2 * width if gated else width),
        0,
        (depth + tile_depth - 1) // tile_depth,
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


@triton.jit
def _locate(
    tile: tl.tensor,
    sizes: tl.tensor,
    experts: tl.constexpr,
    tile_experts: tl.constexpr,
    tile_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile's expert, and the tile's first row within that expert's group.

    A tile that is not needed gets an expert id past the last one.
    """
    expert = tl.arange(0, tile_experts)
    tiles = (tl.load(sizes + expert, expert < experts, 0) + tile_rows - 1) // tile_rows
    earlier = tl.cumsum(tiles, 0) <= tile
    first_tile = tl.sum(tl.where(earlier, tiles, 0), 0)
    return tl.sum(earlier.to(tl.int32), 0), (tile - first_tile) * tile_rows


@triton.jit
def mix(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    chosen: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `width`. Sums each token's expert outputs by routing weight."""
    token = tl.program_id(0).to(index)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.full([tile], 0, tl.float32)
    for rank in range(chosen):
        choice = token * chosen + rank
        result = tl.load(results + choice * width + column, column < width, 0.0)
        total += result.to(tl.float32) * tl.load(shares + choice)
    tl.store(out + token * width + column, total, column < width)
