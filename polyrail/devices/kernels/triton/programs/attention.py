"""Flash-style attention with an online softmax, for both prefill and decoding.

Each row of a tile is a (query, head) pair, and all rows share one sequence and one KV head. So the
heads of a GQA group read their keys once, and even a single query fills several rows of a matmul.
"""

import triton
import triton.language as tl

from polyrail.devices.kernels.triton.programs.attention_grid import locate_rows, locate_split

LOG2_E = tl.constexpr(1.4426950408889634)
"""Scores are scaled for a base-2 softmax, because `exp2` is one instruction and `exp` is four."""


@triton.jit(do_not_specialize=["sequences", "most_queries", "table_stride"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    spans: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    prefixes: tl.tensor,
    slopes: tl.tensor,
    relative_bias: tl.tensor,
    sinks: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    sequences: tl.tensor,
    most_queries: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    table_stride: tl.tensor,
    bias_stride: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    key_extra: tl.constexpr,
    block_size: tl.constexpr,
    scale: tl.constexpr,
    causal: tl.constexpr,
    window: tl.constexpr,
    soft_cap: tl.constexpr,
    reach: tl.constexpr,
    shortest_split: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_depth: tl.constexpr,
    tile_extra: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Serves either the sequences of up to `most_queries` queries, or all the others.

    With `log_totals`, it serves the former, and splits their keys. The grid is then: splits of all
    sequences, KV heads, tiles of rows. `out` is [splits, most_queries, heads, head_dim],
    `log_totals` gets the base-2 logarithm of each softmax's denominator, and `spans` gets each
    sequence's first split and number of splits. Otherwise the grid is: tiles of rows of all
    sequences, KV heads. `out` is then [tokens, heads, head_dim].

    With no `block_size`, a sequence's table is just its first key. `prefixes`, `slopes`, `sinks`
    and `relative_bias` may be None. So are the scales, unless `k` and `v` are int8. Their slots
    lie as many bytes apart as those of `k` and `v`.

    In latent attention `v` is None. A query or key is then `key_extra` elements and a latent of
    `head_dim`, and a key's latent is its value too.
    """
    kv_head = tl.program_id(1)
    if log_totals is None:
        sequence, first_row = locate_rows(query_starts, sequences, group, tile_rows)
    else:
        sequence, split, splits = locate_split(
            query_starts, lengths, sequences, most_queries, window, shortest_split, tile_keys
        )
        first_row = tl.program_id(2) * tile_rows
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    idle = count <= most_queries if log_totals is None else splits == 0
    if idle | (first_row >= count * group):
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
    query_rows = q + (token * q_stride + head * (key_extra + head_dim))[:, None]
    queries = tl.load(query_rows + key_extra + depth, inside, 0.0)
    if k_scales is None:
        queries = queries.to(k.dtype.element_ty)
    if key_extra > 0:
        extra = tl.arange(0, tile_extra)[None, :]
        query_extras = tl.load(query_rows + extra, real[:, None] & (extra < key_extra), 0.0)
        query_extras = query_extras.to(queries.dtype)

    # Find the range of keys that any row of the tile sees. No key before the window is loaded, so
    # freed blocks are never read.
    low = 0
    high = length
    if window is not None:
        low = tl.maximum(past + first_row // group - window + 1, 0)
    if causal:
        high = tl.minimum(tl.max(horizon, 0) + 1, length)
    steps = tl.cdiv(high - low, tile_keys)
    if log_totals is None:
        # Every row sees all keys of `clear` tiles from `first_clear` on, so those need no mask.
        first_clear = 0
        seen_by_all = high
        if window is not None:
            first_clear = tl.cdiv(tl.maximum(tl.max(position, 0) - window + 1 - low, 0), tile_keys)
        if causal:
            seen_by_all = tl.minimum(tl.min(horizon, 0) + 1, length)
        clear = tl.maximum((seen_by_all - low) // tile_keys - first_clear, 0)
        steps -= clear
    else:
        first_step = split * steps // splits
        low += first_step * tile_keys
        steps = (split + 1) * steps // splits - first_step

    table = tables + sequence.to(index) * table_stride
    # The running maximum starts finite, because a row may see no key in a tile.
    top = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.full([tile_rows], 0, tl.float32)
    if sinks is not None:  # A sink is a first key without a value, which only one split takes.
        has_sink = real
        if log_totals is not None:
            has_sink = real & (split == 0)
        top = tl.where(has_sink, tl.load(sinks + head) * LOG2_E, top)
        total = tl.where(has_sink, 1.0, total)
    mixed = tl.full([tile_rows, tile_depth], 0, tl.float32)
    # The loop is compiled twice: with masks, and without. A split is bound by memory and not by its
    # masks, so it has only the first loop, and does not wait for a second pipeline to fill.
    for unmasked in tl.static_range(2 if log_totals is None else 1):
        for step in range(clear if unmasked else steps):
            if unmasked:
                key = low + (first_clear + step) * tile_keys + tl.arange(0, tile_keys)
                present = tl.full([tile_keys], 1, tl.int1)
            else:
                key = low + step * tile_keys + tl.arange(0, tile_keys)
                if log_totals is None:
                    key += tl.where(step < first_clear, 0, clear * tile_keys)
                present = key < high
            if block_size is None:
                slot = tl.load(table) + key
            else:
                block = tl.load(table + key // block_size, present, 0)
                slot = block * block_size + key % block_size
            slot = slot.to(index)
            # Unwritten slots may hold NaN, which a weight of zero would not hide.
            written = present[:, None] & (depth < head_dim)
            key_rows = k + slot[:, None] * k_stride + kv_head * (key_extra + head_dim)
            keys = tl.load(key_rows + key_extra + depth, written, 0.0).to(queries.dtype)
            if v is None:
                values = keys
            else:
                values = tl.load(
                    v + slot[:, None] * v_stride + kv_head * head_dim + depth, written, 0.0
                )

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if key_extra > 0:
                extras = tl.load(key_rows + extra, present[:, None] & (extra < key_extra), 0.0)
                scores = tl.dot(
                    query_extras, tl.trans(extras.to(queries.dtype)), scores, input_precision="ieee"
                )
            scores *= scale * LOG2_E
            if k_scales is not None:
                k_scale = tl.load(k_scales + slot * (k_stride // 4) + kv_head, present, 0.0)
                scores *= k_scale[None, :]
                # Scaling the weights instead would underflow float16.
                v_scale = tl.load(v_scales + slot * (v_stride // 4) + kv_head, present, 0.0)
                values = (values.to(tl.float32) * v_scale[:, None]).to(queries.dtype)
            ahead = key[None, :] - position[:, None]
            if soft_cap is not None:
                tanh = 2 * tl.sigmoid(scores * (2 / (soft_cap * LOG2_E))) - 1  # a portable form
                scores = tanh * (soft_cap * LOG2_E)
            if slopes is not None:
                scores += (tl.load(slopes + head) * LOG2_E)[:, None] * ahead
            if relative_bias is not None:
                nearest = tl.minimum(tl.maximum(ahead + reach, 0), 2 * reach)
                bias = tl.load(relative_bias + nearest * bias_stride + head[:, None])
                scores += bias.to(tl.float32) * LOG2_E
            if not unmasked:
                visible = present[None, :]
                if causal:
                    visible = visible & (key[None, :] <= horizon[:, None])
                if window is not None:
                    visible = visible & (ahead + window > 0)
                scores = tl.where(visible, scores, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            fade = tl.exp2(top - new_top)
            weights = tl.exp2(scores - new_top[:, None])
            top = new_top
            total = total * fade + tl.sum(weights, 1)
            mixed *= fade[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")

    # If a row sees no key of this split, its very low `top` gives it no weight in the merge.
    total = tl.where(total == 0, 1.0, total)
    if log_totals is None:
        place = token * heads + head
    else:
        place = (tl.program_id(0).to(index) * most_queries + row // group) * heads + head
        tl.store(log_totals + place, top + tl.log2(total), real)
        is_first = (split == 0) & (kv_head == 0) & (first_row == 0)
        tl.store(spans + 2 * sequence, tl.program_id(0), is_first)
        tl.store(spans + 2 * sequence + 1, splits, is_first)
    tl.store(out + place[:, None] * head_dim + depth, mixed / total[:, None], inside)


@triton.jit
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    spans: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile_splits: tl.constexpr,
    tile_depth: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: sequences, heads, `most_queries`. Weighs each split by its share of the softmax."""
    sequence, head, query = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    most_queries = tl.num_programs(2)
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if (count > most_queries) | (query >= count):
        return

    begin = tl.load(spans + 2 * sequence)
    end = begin + tl.load(spans + 2 * sequence + 1)
    depth = tl.arange(0, tile_depth)
    top = tl.full([], -1e30, tl.float32)
    total = tl.full([], 0, tl.float32)
    merged = tl.full([tile_depth], 0, tl.float32)
    for first in range(begin, end, tile_splits):
        split = first + tl.arange(0, tile_splits)
        place = (split.to(index) * most_queries + query) * heads + head
        logs = tl.load(log_totals + place, split < end, float("-inf"))
        inside = (split < end)[:, None] & (depth < head_dim)[None, :]
        results = tl.load(parts + place[:, None] * head_dim + depth[None, :], inside, 0.0)
        new_top = tl.maximum(top, tl.max(logs, 0))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(logs - new_top)
        top = new_top
        total = total * fade + tl.sum(weights, 0)
        merged = merged * fade + tl.sum(results * weights[:, None], 0)
    row = (first_token + query).to(index) * heads + head
    tl.store(out + row * head_dim + depth, merged / total, depth < head_dim)
