import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def multiply_heads(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    head_stride: tl.constexpr,
    input_stride: tl.constexpr,
    output_stride: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    copied: tl.constexpr,
    tile_rows: tl.constexpr,
    tile: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, heads, tiles of `outputs` or of `copied`, whichever has more.

    Each head has its own matrix. The `copied` values after its inputs go before its outputs.
    """
    token = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)).to(index)[:, None]
    head, column = tl.program_id(1), (tl.program_id(2) * tile + tl.arange(0, tile))[None, :]
    real = token < tokens
    source = x + token * x_stride + head * (inputs + copied)
    target = out + (token * tl.num_programs(1) + head) * (copied + outputs)
    y = tl.full([tile_rows, tile], 0, tl.float32)
    for first in range(0, inputs, tile):
        along = first + tl.arange(0, tile)
        values = tl.load(source + along[None, :], real & (along[None, :] < inputs), 0.0)
        place = head * head_stride + along[:, None] * input_stride + column * output_stride
        factors = tl.load(weight + place, (along[:, None] < inputs) & (column < outputs), 0.0)
        y = tl.dot(values.to(factors.dtype), factors, y, input_precision="ieee")
    tl.store(target + copied + column, y, real & (column < outputs))
    if copied > 0:
        is_copied = real & (column < copied)
        tl.store(target + column, tl.load(source + inputs + column, is_copied), is_copied)
