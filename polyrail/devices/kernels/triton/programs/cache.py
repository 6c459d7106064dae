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
    """Grid: tiles of tokens, tiles of `width`. Each cache is [slots, width], or None."""
    token = (tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)).to(index)[:, None]
    column = (tl.program_id(1) * tile_width + tl.arange(0, tile_width))[None, :]
    inside = (token < tokens) & (column < width)
    target = tl.load(slots + token, token < tokens, 0).to(index) * width + column
    tl.store(k_cache + target, tl.load(k + token * k_stride + column, inside), inside)
    if v_cache is not None:
        tl.store(v_cache + target, tl.load(v + token * v_stride + column, inside), inside)


@triton.jit(do_not_specialize=["tokens"])
def write_int8_kv(
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    tokens: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    slot_bytes: tl.tensor,
    head_dim: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of tokens, KV heads. Codes and scales are views of the same slots."""
    token = (tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)).to(index)
    head, real = tl.program_id(1), token < tokens
    depth = tl.arange(0, tile_depth)[None, :]
    column, inside = head * head_dim + depth, real[:, None] & (depth < head_dim)
    slot = tl.load(slots + token, real, 0).to(index)
    codes_at, scale_at = slot[:, None] * slot_bytes + column, slot * (slot_bytes // 4) + head

    codes, scale = _round_heads(tl.load(k + token[:, None] * k_stride + column, inside, 0.0))
    tl.store(k_cache + codes_at, codes, inside)
    tl.store(k_scales + scale_at, scale, real)
    if v_cache is not None:
        codes, scale = _round_heads(tl.load(v + token[:, None] * v_stride + column, inside, 0.0))
        tl.store(v_cache + codes_at, codes, inside)
        tl.store(v_scales + scale_at, scale, real)


@triton.jit
def _round_heads(heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    x = heads.to(tl.float32)
    # `tl.max` may drop a NaN, so adding the sum of `x * 0` restores it.
    scale = tl.max(tl.abs(x), 1) * (1 / 127) + tl.sum(x * 0, 1)
    steps = x / tl.maximum(scale, 1.1754944e-38)[:, None]
    # After adding 1.5 * 2**23, the last bits are the nearest integer.
    return (steps + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), scale
