"""Flash-style attention with an online softmax, for both prefill and decoding.

Each row of a tile is a (query, head) pair, and all rows share one sequence and one KV head. So the
heads of a GQA group read their keys once, and even a single query fills several rows of a matmul.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["sequences", "table_stride"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    prefixes: tl.tensor,
    slopes: tl.tensor,
    relative_bias: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    sequences: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    table_stride: tl.tensor,
    bias_stride: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    block_size: tl.constexpr,
    scale: tl.constexpr,
    causal: tl.constexpr,
    window: tl.constexpr,
    soft_cap: tl.constexpr,
    reach: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tiles of rows, KV heads, splits of the keys.

    `out` is [tokens, heads, splits, head_dim]. `log_totals`, unless None, gets the logarithm of
    each softmax's denominator. With no `block_size`, a sequence's table is just its first key.
    `prefixes`, `slopes` and `relative_bias` may be None. So are the scales, unless `k` and `v` are
    int8. Their slots lie as many bytes apart as those of `k` and `v`.
    """
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    sequence, first_row = _locate(tl.program_id(0), query_starts, sequences, group, tile_rows)
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= count * group:
        return

    length = tl.load(lengths + sequence)
    past = length - count
    row = first_row + tl.arange(0, tile_rows)
    real = row < count * group
    token = (first_token + row // group).to(index)
    head = kv_head * group + row % group
    position = past + row // group
    horizon = position  # the last key that a row sees, if causal
    if prefixes is not None:
        horizon = tl.maximum(position, tl.load(prefixes + sequence) - 1)
    depth = tl.arange(0, tile_depth)[None, :]
    inside = real[:, None] & (depth < head_dim)
    queries = tl.load(q + (token * q_stride + head * head_dim)[:, None] + depth, inside, 0.0)
    if k_scales is None:
        queries = queries.to(k.dtype.element_ty)

    # Find the range of keys that any row of the tile sees, and then this split's share of it. No
    # key before the window is loaded, so freed blocks are never read.
    low = 0
    high = length
    if window is not None:
        low = tl.maximum(past + first_row // group - window + 1, 0)
    if causal:
        high = tl.minimum(tl.max(horizon, 0) + 1, length)
    share = tl.cdiv(high - low, splits * tile_keys) * tile_keys
    low += split * share
    high = tl.minimum(low + share, high)

    table = tables + sequence.to(index) * table_stride
    # The running maximum starts finite, because a row may see no key in a tile.
    top = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.full([tile_rows], 0, tl.float32)
    mixed = tl.full([tile_rows, tile_depth], 0, tl.float32)
    for first_key in range(low, high, tile_keys):
        key = first_key + tl.arange(0, tile_keys)
        present = key < high
        if block_size is None:
            slot = tl.load(table) + key
        else:
            slot = tl.load(table + key // block_size, present, 0) * block_size + key % block_size
        slot = slot.to(index)
        # Unwritten slots may hold NaN, which a weight of zero would not hide.
        written = present[:, None] & (depth < head_dim)
        keys = tl.load(k + slot[:, None] * k_stride + kv_head * head_dim + depth, written, 0.0)
        values = tl.load(v + slot[:, None] * v_stride + kv_head * head_dim + depth, written, 0.0)

        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * scale
        if k_scales is not None:
            scores *= tl.load(k_scales + slot * (k_stride // 4) + kv_head, present, 0.0)[None, :]
            # Scaling the weights instead would underflow float16.
            v_scale = tl.load(v_scales + slot * (v_stride // 4) + kv_head, present, 0.0)
            values = (values.to(tl.float32) * v_scale[:, None]).to(queries.dtype)
        ahead = key[None, :] - position[:, None]
        if soft_cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 / soft_cap)) - 1) * soft_cap  # a portable tanh
        if slopes is not None:
            scores += tl.load(slopes + head)[:, None] * ahead
        if relative_bias is not None:
            nearest = tl.minimum(tl.maximum(ahead + reach, 0), 2 * reach)
            scores += tl.load(relative_bias + nearest * bias_stride + head[:, None]).to(tl.float32)
        visible = present[None, :]
        if causal:
            visible = visible & (key[None, :] <= horizon[:, None])
        if window is not None:
            visible = visible & (ahead + window > 0)
        scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        fade = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top[:, None])
        top = new_top
        total = total * fade + tl.sum(weights, 1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")

    # This split is empty, and its very low `top` gives it no weight when splits are merged.
    total = tl.where(total == 0, 1.0, total)
    place = (token * heads + head) * splits + split
    tl.store(out + place[:, None] * head_dim + depth, mixed / total[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + place, top + tl.log(total), real)


@triton.jit
def _locate(
    tile: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    group: tl.constexpr,
    tile_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile's sequence, and the tile's first row within that sequence.

    Each sequence gets one more tile than its rows fill. That way its first tile can be computed
    from its first token, and the grid from shapes alone. A tile that is not needed has no rows.
    """
    sequence = -1
    for first in range(0, sequences, 256):
        other = first + tl.arange(0, 256)
        exists = other < sequences
        begins = tl.load(query_starts + other, exists, 0) * group // tile_rows + other
        sequence += tl.sum((exists & (begins <= tile)).to(tl.int32), 0)
    first_tile = tl.load(query_starts + sequence) * group // tile_rows + sequence
    return sequence, (tile - first_tile) * tile_rows


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    head_dim: tl.constexpr,
    tile_splits: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens times heads. Weighs each split's result by its share of the softmax."""
    row = tl.program_id(0).to(index)
    split = tl.arange(0, tile_splits)
    depth = tl.arange(0, tile_depth)
    place = row * splits + split
    logs = tl.load(log_totals + place, split < splits, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (depth < head_dim)[None, :]
    results = tl.load(parts + place[:, None] * head_dim + depth[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + row * head_dim + depth, merged, depth < head_dim)
