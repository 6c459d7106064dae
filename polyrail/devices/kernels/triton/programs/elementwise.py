import triton
import triton.language as tl


@triton.jit
def apply_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    width: tl.constexpr,
    one_column: tl.constexpr,
    sigmoid: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of `width`."""
    token = tl.program_id(0).to(index)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = column < width
    gate_column = column * (0 if one_column else 1)
    factor = tl.load(gate + token * gate_stride + gate_column, inside, 0.0).to(tl.float32)
    if sigmoid:
        factor = tl.sigmoid(factor)
    y = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * width + column, y * factor, inside)


@triton.jit
def concatenate(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    x_width: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of the output's `width`."""
    token = tl.program_id(0).to(index)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    is_left, inside = column < x_width, column < width
    left = tl.load(x + token * x_stride + column, is_left, 0.0)
    right = tl.load(y + token * y_stride + (column - x_width), inside & (column >= x_width), 0.0)
    tl.store(out + token * width + column, tl.where(is_left, left, right), inside)
