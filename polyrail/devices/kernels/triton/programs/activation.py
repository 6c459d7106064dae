import triton
import triton.language as tl

from polyrail.ops import activation

SWIGLU_LIMIT = tl.constexpr(activation.SWIGLU_LIMIT)
SWIGLU_ALPHA = tl.constexpr(activation.SWIGLU_ALPHA)


@triton.jit
def activate(
    x: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
    gated: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of the output's `width`."""
    token = tl.program_id(0).to(index)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = column < width
    source = x + token * x_stride + column
    y = activated(tl.load(source, inside, 0.0).to(tl.float32), kind)
    if gated:
        y *= gated_value(tl.load(source + width, inside, 0.0).to(tl.float32), kind)
    tl.store(out + token * width + column, y, inside)


@triton.jit
def activated(y: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "silu":
        y *= tl.sigmoid(y)
    elif kind == "gelu":
        y *= 0.5 + 0.5 * tl.math.erf(y * 0.7071067811865476)
    elif kind == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and only vendors' libraries have a tanh.
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif kind == "clamped_silu":
        y = tl.where(y > SWIGLU_LIMIT, SWIGLU_LIMIT, y)
        y *= tl.sigmoid(y * SWIGLU_ALPHA)
    elif kind == "squared_relu":
        y = tl.where(y < 0, 0.0, y * y)
    else:
        tl.static_assert(kind == "relu")
        y = tl.where(y < 0, 0.0, y)
    return y


@triton.jit
def gated_value(up: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The factor that multiplies an activated gate."""
    if kind == "clamped_silu":
        up = tl.where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, up)
        up = tl.where(up + SWIGLU_LIMIT < 0, 0.0 - SWIGLU_LIMIT, up) + 1
    return up
