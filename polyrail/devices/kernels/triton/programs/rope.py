import triton
import triton.language as tl


@triton.jit
def rotate(
    q: tl.tensor,
    k: tl.tensor,
    angles: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    angles_stride: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_pairs: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens, tiles of heads. Values past the first `pairs` pairs are copied unchanged."""
    token = tl.program_id(0).to(index)
    head = (tl.program_id(1) * tile_heads + tl.arange(0, tile_heads))[:, None]
    pair = tl.arange(0, tile_pairs)[None, :]
    cos = tl.load(angles + token * angles_stride + pair, pair < pairs, 1.0)
    sin = tl.load(angles + token * angles_stride + pairs + pair, pair < pairs, 0.0)
    first = 2 * pair
    second = first + 1
    if not interleaved:
        if pairs == tile_pairs:  # spelled out, so that the compiler sees contiguous loads
            first = pair
            second = pair + pairs
        else:
            first = tl.where(pair < pairs, pair, first)
            second = tl.where(pair < pairs, pair + pairs, second)

    q_row = q_out + token * heads * head_dim
    k_row = k_out + token * kv_heads * head_dim
    _turn(q + token * q_stride, q_row, head, first, second, cos, sin, heads, head_dim)
    _turn(k + token * k_stride, k_row, head, first, second, cos, sin, kv_heads, head_dim)


@triton.jit
def _turn(
    row: tl.tensor,
    out: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
) -> None:
    has_first = (head < heads) & (first < head_dim)
    has_second = (head < heads) & (second < head_dim)
    a = tl.load(row + head * head_dim + first, has_first, 0.0).to(tl.float32)
    b = tl.load(row + head * head_dim + second, has_second, 0.0).to(tl.float32)
    tl.store(out + head * head_dim + first, a * cos - b * sin, has_first)
    tl.store(out + head * head_dim + second, b * cos + a * sin, has_second)
