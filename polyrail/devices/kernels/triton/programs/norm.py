import triton
import triton.language as tl


@triton.jit
def normalise(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.constexpr,
    eps: tl.constexpr,
    centred: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens. `residual` and `bias` may be None."""
    token = tl.program_id(0).to(index)
    column = tl.arange(0, tile)
    inside = column < width
    y = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * residual_stride + column, inside, 0.0).to(tl.float32)
        rounded = y.to(total.dtype.element_ty)
        tl.store(total + token * width + column, rounded, inside)
        y = rounded.to(tl.float32)
    if centred:
        y = tl.where(inside, y - tl.sum(y, 0) / width, 0.0)
    y /= tl.sqrt(tl.sum(y * y, 0) / width + eps)
    y *= tl.load(weight + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * width + column, y, inside)


@triton.jit
def normalise_groups(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    group_size: tl.constexpr,
    shares_weight: tl.constexpr,
    gates_input: tl.constexpr,
    eps: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, groups. `gate` and `weight` may be None."""
    token, within = tl.program_id(0).to(index), tl.arange(0, tile)
    column, inside = tl.program_id(1) * group_size + within, within < group_size
    y = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
    squares = y * y
    if gate is not None:
        factor = tl.load(gate + token * gate_stride + column, inside, 0.0).to(tl.float32)
        y *= factor * tl.sigmoid(factor)
        if gates_input:
            squares = y * y
    y /= tl.sqrt(tl.sum(squares, 0) / group_size + eps)
    if weight is not None:
        y *= tl.load(weight + (within if shares_weight else column), inside, 0.0).to(tl.float32)
    tl.store(out + token * tl.num_programs(1) * group_size + column, y, inside)
