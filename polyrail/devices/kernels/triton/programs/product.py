"""One tile of `activation(x @ weights.T + bias)`, for float or quantised weights.

The tile is computed transposed, with the weights as the matmul's first operand. Hopper's tensor
cores can take that operand from registers, so dequantised weights never pass through shared memory.
It also leaves the tokens on the side of the matmul that may be short.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.activation import activated, gated_value
from polyrail.devices.kernels.triton.programs.dequantize import dequantized, in_bounds

GATE_RUN = tl.constexpr(8)
"""Gate rows and up rows alternate in runs of this many, so that one thread gets both results."""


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
    first_step: tl.tensor,
    steps: tl.tensor,
    depth: tl.constexpr,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    values: tl.constexpr,
    packed_math: tl.constexpr,
    tile_width: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """The grid's second axis picks a tile of `width`. The first three arguments are [rows, 1].

    The weights are `width` rows from `first_row` on, or if `gated` twice that, with gates first.
    Float weights have no `scales`. A step takes `tile_depth` columns, and there is at least one.
    """
    tile_rows: tl.constexpr = real.shape[0]
    column = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    row, exists = first_row + column, column < width
    if gated:
        both = tl.arange(0, 2 * tile_width)
        pair = tl.program_id(1) * tile_width + both // (2 * GATE_RUN) * GATE_RUN + both % GATE_RUN
        row, exists = first_row + pair + both // GATE_RUN % 2 * width, pair < width

    is_ragged: tl.constexpr = depth % tile_depth != 0
    y = tl.full([row.shape[0], tile_rows], 0, tl.float32)
    # If it seemed that the loop might not run, ptxas would wait for each matmul before the next.
    for step in range(tl.maximum(steps, 1)):
        first = (first_step + step) * tile_depth
        along = (first + tl.arange(0, tile_depth))[None, :]
        inputs = tl.load(x_rows + along, in_bounds(real, along, depth, is_ragged), 0.0)
        if scales is None:
            inside = in_bounds(exists[:, None], along, depth, is_ragged)
            factors = tl.load(weights + row[:, None] * depth + along, inside, 0.0)
        else:
            factors = dequantized(
                weights,
                scales,
                zeros,
                row,
                exists,
                first,
                inputs.dtype,
                depth,
                bits,
                group_size,
                values,
                packed_math,
                tile_depth,
            )
        y = tl.dot(factors, tl.trans(inputs.to(factors.dtype)), y, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + row, exists, 0.0).to(tl.float32)[:, None]
    if gated:
        runs = tl.reshape(y, [tile_width // GATE_RUN, 2, GATE_RUN, tile_rows])
        gate, up = tl.split(tl.permute(runs, 0, 2, 3, 1))
        y = tl.reshape(activated(gate, kind) * gated_value(up, kind), [tile_width, tile_rows])
    elif kind is not None:
        y = activated(y, kind)
    tl.store(out_rows + column[None, :], tl.trans(y), real & (column[None, :] < width))
