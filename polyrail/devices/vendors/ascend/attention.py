"""Prefill, decode and mixed batches on one fused op, over the reference's cache layout."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.vendors.ascend.vendor import A2_AND_A3, Kernel, npu

BLOCK_SIZE = 128
MASK_SIZE = 2048
HEAD_SIZES = (64, 128, 192)
MOST_HEADS, MOST_HEADS_PER_KV_HEAD = 256, 64
MOST_SEQUENCES, MOST_KEYS = 4096, 262144
NO_MASK, CAUSAL_FROM_THE_END = 0, 3


class Attention(Kernel, ops.Attention):
    capturable = False  # the op takes its lengths from the host

    def unsupported(self) -> str | None:
        if reason := self.lacks("npu_fused_infer_attention_score", A2_AND_A3):
            return reason
        if self.dtype == torch.float32:
            return "it takes float16 or bfloat16, not float32"
        if self.head_dim not in HEAD_SIZES:
            return f"heads of {self.head_dim} are not among {HEAD_SIZES}"
        if self.heads > min(MOST_HEADS, MOST_HEADS_PER_KV_HEAD * self.kv_heads):
            return f"it takes {MOST_HEADS} heads at most, {MOST_HEADS_PER_KV_HEAD} to a KV head"
        if self.soft_cap is not None or self.alibi_slopes is not None:
            return "it has no soft cap and no ALiBi"
        if self.window is not None:
            return "its sliding window is documented not to apply while decoding"
        if self.block_size is None:
            return None
        if self.block_size != BLOCK_SIZE:
            return f"it takes blocks of {BLOCK_SIZE} tokens, not {self.block_size}"
        return self.lacks("npu_scatter_pa_kv_cache", A2_AND_A3, optional="cache_mode")

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        k, v = self._by_head(k), self._by_head(v)
        npu.npu_scatter_pa_kv_cache(k, v, cache[0], cache[1], slots, cache_mode="Norm")

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        assert rows.block_tables is not None
        starts, lengths = rows.host_query_starts, rows.host_lengths
        if max(lengths) > MOST_KEYS:
            return super().__call__(q, cache, rows)
        keys, values = cache.flatten(-2)
        outputs = [
            self._fused(
                q,
                keys,
                values,
                starts[first : end + 1],
                actual_seq_lengths_kv=lengths[first:end],
                block_table=rows.block_tables[first:end],
                block_size=BLOCK_SIZE,
            )
            for first, end in _runs(lengths, 0, len(lengths), blocks=len(keys))
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        if len(rows.host_lengths) > MOST_SEQUENCES or max(rows.host_lengths) > MOST_KEYS:
            return super().uncached(q, k, v, rows)
        k, v, key_ends = self._by_head(k), self._by_head(v), list(accumulate(rows.host_lengths))
        return self._fused(q, k, v, rows.host_query_starts, actual_seq_lengths_kv=key_ends)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, starts: list[int], **keys: Any) -> Tensor:
        """Attends for the sequences whose query rows are delimited by `starts`.

        `keys` holds the op's arguments that locate their keys and values.
        """
        out: Tensor = npu.npu_fused_infer_attention_score(
            self._by_head(q[starts[0] : starts[-1]]),
            k,
            v,
            input_layout="TND",
            actual_seq_lengths=[end - starts[0] for end in starts[1:]],
            num_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            scale=self.scale,
            atten_mask=self.device.causal_mask if self.causal else None,
            sparse_mode=CAUSAL_FROM_THE_END if self.causal else NO_MASK,
            **keys,
        )[0]
        return out.flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.contiguous().view(len(x), -1, self.head_dim)


def _runs(lengths: list[int], first: int, end: int, blocks: int) -> list[tuple[int, int]]:
    """Splits a batch into runs of sequences that one call can take. Usually there is one run.

    The op requires that a call read no more blocks than the cache has, and it counts a shared block
    once for each sequence that reads it.
    """
    read = sum(math.ceil(length / BLOCK_SIZE) for length in lengths[first:end])
    if end - first == 1 or (read <= blocks and end - first <= MOST_SEQUENCES):
        return [(first, end)]
    middle = (first + end) // 2
    return _runs(lengths, first, middle, blocks) + _runs(lengths, middle, end, blocks)
