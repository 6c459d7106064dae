"""FlashAttention-3 as the first tier of paged attention, on Hopper cards where it is installed.

It only reads the KV cache. The next tier writes the cache, in the reference's layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cached_property
from importlib import import_module
from typing import ClassVar

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.probing import import_failure, installed

INTERFACE, BUILD_CONFIG = "flash_attn_interface", "flash_attn_config"
HOPPER = "sm_90"
HEAD_SIZES = (64, 96, 128, 192, 256)
"""A head runs in the kernel for the next of these that the build has."""
HEAD_ALIGNMENT = 8
SMALLEST_KEY_TILE = 64


def kernels(arch: str, lower_tiers: Sequence[type[ops.Op]]) -> list[type[ops.Op]]:
    """Returns the tier to put before `lower_tiers`. It is empty if the package is not installed."""
    if not installed(INTERFACE):
        return []
    return [type("Attention", (Attention,), {"arch": arch, "lower_tiers": tuple(lower_tiers)})]


class Attention(ops.Attention):
    capturable = True
    arch: ClassVar[str]
    lower_tiers: ClassVar[Sequence[type[ops.Op]]]

    @property
    def provider(self) -> str:
        return "flash-attention-3"

    def unsupported(self) -> str | None:
        if self.arch != HOPPER:
            return f"it needs a Hopper card ({HOPPER}), and this one is {self.arch}"
        if self.block_size is None:
            return "it serves only attention with a KV cache"
        if self.dtype not in (torch.float16, torch.bfloat16) or self.activation_dtype != self.dtype:
            return "weights and activations must both be float16 or both be bfloat16"
        if self.alibi_slopes is not None:
            return "it does not implement ALiBi"
        if self.head_dim % HEAD_ALIGNMENT:
            return f"heads of {self.head_dim} are not a multiple of {HEAD_ALIGNMENT}"
        return import_failure(INTERFACE) or self._missing_from_build()

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self._next_tier().write(cache, k, v, slots)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        self._next_tier().copy_blocks(cache, sources, targets)

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        out: Tensor = import_module(INTERFACE).flash_attn_with_kvcache(
            q.unflatten(1, (self.heads, self.head_dim)),
            *cache.unbind(),
            page_table=rows.block_tables,
            cache_seqlens=rows.lengths,
            cache_leftpad=self._first_keys(rows),
            cu_seqlens_q=rows.query_starts,
            # A bound from shapes alone, so that it holds for every replay of a graph.
            max_seqlen_q=len(q) - len(rows.lengths) + 1,
            softmax_scale=self.scale,
            causal=self.causal,
            window_size=(-1 if self.window is None else self.window - 1, -1),
            softcap=self.soft_cap or 0.0,
            num_splits=0,  # it then splits each sequence by its length, on the device
        )
        return out.flatten(1)

    def _first_keys(self, rows: ops.AttentionMetadata) -> Tensor | None:
        """Where each sequence's keys begin. This keeps stale values, which may be NaN, unread.

        FlashAttention loads whole tiles of values, and gives those that it masks a weight of zero.
        Its tiles start at the first key, so none reaches into a block that the window has freed.
        """
        assert self.block_size is not None
        if self.window is not None:
            return (rows.lengths - rows.query_starts.diff() - (self.window - 1)).clamp(min=0)
        # If a block holds whole tiles, it reads past a sequence's end, unless given first keys.
        return torch.zeros_like(rows.lengths) if self.block_size >= SMALLEST_KEY_TILE else None

    def _missing_from_build(self) -> str | None:
        left_out = _left_out_of_build()
        needed = {
            "PAGEDKV": True,
            "VARLEN": True,
            "FP16": self.dtype == torch.float16,
            "LOCAL": self.window is not None,
            "SOFTCAP": self.soft_cap is not None,
        }
        for feature, is_needed in needed.items():
            if is_needed and feature in left_out:
                return f"it was built with FLASH_ATTENTION_DISABLE_{feature}"
        widest = max((size for size in HEAD_SIZES if f"HDIM{size}" not in left_out), default=0)
        if self.head_dim > widest:
            return f"heads of {self.head_dim} are wider than {widest}"
        return None

    @cached_property
    def _next_tier(self) -> Callable[[], ops.Attention]:
        """Gives a function, because an op that holds another is captured only if both can be."""
        registry = ops.OpRegistry(self.lower_tiers, self.dtype, self.activation_dtype, self.device)
        registry.logs_fallbacks = False  # which would speak of attention as a whole
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        bound = registry.bind(replace(ops.Attention(**settings), rope=None))
        return lambda: bound


def _left_out_of_build() -> set[str]:
    """Older releases do not record this. A call that their build cannot serve then raises."""
    if not installed(BUILD_CONFIG):
        return set()
    flags = import_module(BUILD_CONFIG).CONFIG["build_flags"]
    return {flag.partition("_DISABLE_")[2] for flag, is_set in flags.items() if is_set}
