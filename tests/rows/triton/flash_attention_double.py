"""Stands in for FlashAttention-3's `flash_attn_interface`, on the host.

It takes the arguments that Polyrail uses, and has the checks of `mha_fwd` in hopper/flash_api.cpp.
It also reads what the real kernel reads: whole tiles of values, of which the masked ones get a
weight of zero. So a NaN that would reach the real kernel's output reaches this one's.
"""

from itertools import pairwise

import torch

KEY_TILE = 128


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    cache_leftpad,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal,
    window_size,
    softcap,
    num_splits,
):
    (_, heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.dtype == k_cache.dtype == v_cache.dtype
    assert q.stride(-1) == k_cache.stride(-1) == v_cache.stride(-1) == 1
    assert head_dim % 8 == heads % kv_heads == 0
    assert head_dim <= 256
    assert isinstance(softcap, float)
    assert 0 <= num_splits <= 256
    first_keys = torch.zeros_like(cache_seqlens) if cache_leftpad is None else cache_leftpad
    assert {x.dtype for x in (page_table, cu_seqlens_q, cache_seqlens, first_keys)} == {torch.int32}
    assert len(page_table) == len(cache_seqlens) == len(first_keys) == len(cu_seqlens_q) - 1
    left, right = window_size[0], 0 if causal else window_size[1]
    # The real one then loads with TMA, which does not stop at a sequence's end.
    reads_past_end = cache_leftpad is None and page_size % KEY_TILE == 0

    out = torch.full_like(q, torch.nan, memory_format=torch.contiguous_format)
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        assert end - start <= max_seqlen_q
        first, length = int(first_keys[sequence]), int(cache_seqlens[sequence])
        assert 0 <= first < length
        position = torch.arange(length - (end - start), length)
        if left >= 0:
            first += max(int(position[0]) - left - first, 0) // KEY_TILE * KEY_TILE
        key = torch.arange(first, length + (-length % KEY_TILE if reads_past_end else 0))
        slots = page_table[sequence, key // page_size], key % page_size
        k, v = (
            x[slots].float().repeat_interleave(heads // kv_heads, 1) for x in (k_cache, v_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), k) * softmax_scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        ahead = key - position[:, None]
        hidden = (
            (key >= length) | ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        )
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
