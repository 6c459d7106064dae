import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def write_kv(
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    tokens: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    width: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_width: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, tiles of `width`. Each cache is [slots, width]."""
    token = (tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)).to(index)[:, None]
    column = (tl.program_id(1) * tile_width + tl.arange(0, tile_width))[None, :]
    inside = (token < tokens) & (column < width)
    target = tl.load(slots + token, token < tokens, 0).to(index) * width + column
    tl.store(k_cache + target, tl.load(k + token * k_stride + column, inside), inside)
    tl.store(v_cache + target, tl.load(v + token * v_stride + column, inside), inside)
