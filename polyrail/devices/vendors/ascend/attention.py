"""Attention on torch-npu's fused ops, over the reference's cache layout."""

import math
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.vendors.ascend.vendor import A2_AND_LATER, Kernel, npu
from polyrail.devices.vendors.sliding_window import without_freed_blocks

BLOCK_SIZE = 128
MASK_SIZE = 2048
HEAD_SIZES = (64, 128, 192, 256)
"""Some releases of CANN refuse 64 and 256. The check on first use then takes the next kernel."""
MOST_HEADS, MOST_HEADS_PER_KV_HEAD = 256, 64
NO_MASK, CAUSAL_FROM_THE_END, BAND_FROM_THE_END = 0, 3, 4


class PagedAttention(Kernel, ops.Attention):
    """What the vendor's attention ops have in common: their limits, and the cache write."""

    capturable = False  # the ops take their lengths from the host

    most_sequences: ClassVar[int]
    most_keys: ClassVar[int]

    def unsupported(self) -> str | None:
        if self.dtype == torch.float32:
            return "it takes float16 or bfloat16, not float32"
        if self.heads > min(MOST_HEADS, MOST_HEADS_PER_KV_HEAD * self.kv_heads):
            return f"it takes {MOST_HEADS} heads at most, {MOST_HEADS_PER_KV_HEAD} to a KV head"
        if self.soft_cap is not None or self.alibi_slopes is not None:
            return "it has no soft cap and no ALiBi"
        if self.block_size not in (None, BLOCK_SIZE):
            return f"it takes blocks of {BLOCK_SIZE} tokens, not {self.block_size}"
        return None

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if not self._has_fused_write:
            super().write(cache, k, v, slots)
            return
        k, v = self._by_head(k), self._by_head(v)
        npu.npu_scatter_pa_kv_cache(k, v, cache[0], cache[1], slots, cache_mode="Norm")

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        live = without_freed_blocks(self, rows)
        assert live.block_tables is not None
        starts, lengths = live.host_query_starts, live.host_lengths
        if max(lengths) > self.most_keys:
            return super().__call__(q, cache, rows)
        keys, values = cache.flatten(-2)
        outputs = [
            self._paged(
                q[starts[first] : starts[end]],
                keys,
                values,
                query_ends=[start - starts[first] for start in starts[first + 1 : end + 1]],
                lengths=lengths[first:end],
                tables=live.block_tables[first:end],
            )
            for first, end in self._runs(lengths, 0, len(lengths), blocks=len(keys))
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _paged(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        query_ends: list[int],
        lengths: list[int],
        tables: Tensor,
    ) -> Tensor:
        """One call of the vendor's op. `keys` and `values` are the two halves of the cache."""
        raise NotImplementedError

    def _runs(self, lengths: list[int], first: int, end: int, blocks: int) -> list[tuple[int, int]]:
        """Splits a batch into runs of sequences that one call can take. Usually there is one run.

        A call may read no more blocks than the cache has, and a shared block counts once for each
        sequence that reads it.
        """
        read = sum(math.ceil(length / BLOCK_SIZE) for length in lengths[first:end])
        if end - first == 1 or (read <= blocks and end - first <= self.most_sequences):
            return [(first, end)]
        middle = (first + end) // 2
        return self._runs(lengths, first, middle, blocks) + self._runs(lengths, middle, end, blocks)

    @cached_property
    def _has_fused_write(self) -> bool:
        """Before torch-npu 2.10, the op cannot be told the cache's layout."""
        return not self.lacks("npu_scatter_pa_kv_cache", A2_AND_LATER, optional="cache_mode")

    def _by_head(self, x: Tensor) -> Tensor:
        return x.contiguous().view(len(x), -1, self.head_dim)


class Attention(PagedAttention):
    """Prefill, decode and mixed batches, all on one op."""

    most_sequences, most_keys = 4096, 262144

    def unsupported(self) -> str | None:
        if reason := self.lacks("npu_fused_infer_attention_score", A2_AND_LATER):
            return reason
        if self.head_dim not in HEAD_SIZES:
            return f"heads of {self.head_dim} are not among {HEAD_SIZES}"
        if self.window is not None and not self.causal:
            return "it has no sliding window that looks ahead"
        return super().unsupported()

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        lengths = rows.host_lengths
        if len(lengths) > self.most_sequences or max(lengths) > self.most_keys:
            return super().uncached(q, k, v, rows)
        k, v, key_ends = self._by_head(k), self._by_head(v), list(accumulate(lengths))
        starts = rows.host_query_starts
        return self._fused(q[: starts[-1]], k, v, starts[1:], key_ends)

    def _paged(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        query_ends: list[int],
        lengths: list[int],
        tables: Tensor,
    ) -> Tensor:
        paging = {"block_table": tables, "block_size": BLOCK_SIZE}
        return self._fused(q, keys, values, query_ends, lengths, **paging)

    def _fused(
        self, q: Tensor, k: Tensor, v: Tensor, query_ends: list[int], keys: list[int], **paging: Any
    ) -> Tensor:
        """`keys` holds each sequence's length if paged, and otherwise the row at which it ends."""
        out: Tensor = npu.npu_fused_infer_attention_score(
            self._by_head(q),
            k,
            v,
            input_layout="TND",
            actual_seq_lengths=query_ends,
            actual_seq_lengths_kv=keys,
            num_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            scale=self.scale,
            **self._masking(),
            **paging,
        )[0]
        return out.flatten(1)

    def _masking(self) -> dict[str, Any]:
        if not self.causal:
            return {"sparse_mode": NO_MASK}
        mask = {"atten_mask": self.device.causal_mask}
        if self.window is None:
            return mask | {"sparse_mode": CAUSAL_FROM_THE_END}
        # `pre_tokens` counts the keys before the query's own, and the window includes its own.
        band = {"pre_tokens": self.window - 1, "next_tokens": 0}
        return mask | {"sparse_mode": BAND_FROM_THE_END} | band


class DecodeAttention(PagedAttention):
    """Steps of one query a sequence, where `Attention` cannot serve: on a 310P, or for odd heads.

    The reference runs the other steps.
    """

    most_sequences, most_keys = 256, 65536  # the 310P's limits

    @property
    def provider(self) -> str:
        return "torch-npu+reference"

    def unsupported(self) -> str | None:
        if reason := self.lacks("npu_incre_flash_attention", ("310P", "A2")):
            return reason
        if self.block_size is None or self.window is not None:
            return "it needs a KV cache, and has no sliding window"
        if self.head_dim % 16 or self.head_dim > 512 or self.kv_heads * self.head_dim > 65535:
            return "it takes heads in multiples of 16 up to 512, and 65535 values of keys a token"
        return super().unsupported()

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        if rows.host_query_starts[-1] == len(rows.host_lengths):
            return super().__call__(q, cache, rows)
        return ops.Attention.__call__(self, q, cache, rows)

    def _paged(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        query_ends: list[int],
        lengths: list[int],
        tables: Tensor,
    ) -> Tensor:
        out: Tensor = npu.npu_incre_flash_attention(
            q.contiguous()[:, None],
            keys,
            values,
            input_layout="BSH",
            actual_seq_lengths=lengths,
            num_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            scale_value=self.scale,
            block_table=tables,
            block_size=BLOCK_SIZE,
        )
        return out[:, 0]
