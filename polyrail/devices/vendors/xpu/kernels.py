"""The op contracts, served by IPEX. Only `extension.py` knows when it is safe to import this."""

from importlib import import_module
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices.vendors.sliding_window import without_freed_blocks

llm = import_module("intel_extension_for_pytorch").llm


class Kernel(ops.Op):
    @property
    def provider(self) -> str:
        return "ipex"


class Norm(Kernel, ops.Norm):
    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # IPEX's fused add overwrites the residual, and a copy would cost as much as this sum.
        total = (x if residual is None else x + residual).contiguous()
        if self.kind == "layer":
            y = llm.functional.fast_layer_norm(total, [self.width], weight, bias, self.eps)
            return y, total
        y = llm.functional.rms_norm(total, weight, self.eps)
        return y if bias is None else y + bias, total


class Activation(Kernel, ops.Activation):
    def unsupported(self) -> str | None:
        return None if self.gated and self.kind != "relu" else "only gated SiLU and GELU are fused"

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        out = x.new_empty(gate.shape)
        if self.kind == "silu":
            llm.functional.silu_mul(gate, up, out)
        else:
            llm.functional.gelu_mul(gate, up, out, "tanh" if self.kind == "gelu_tanh" else "none")
        return out


class Rope(Kernel, ops.Rope):
    def unsupported(self) -> str | None:
        return "IPEX's builds disagree on interleaved pairs" if self.interleaved else None

    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        # IPEX rotates in place.
        q, k = (x.clone(memory_format=torch.contiguous_format) for x in (q, k))
        pairs = (x.view(len(x), -1, self.head_dim)[..., : self.rotary_dim] for x in (q, k))
        cos, sin = angles[:, None].chunk(2, dim=-1)
        llm.functional.rotary_embedding(*pairs, sin, cos, self.rotary_dim, rotary_half=True)
        return q, k


class Attention(Kernel, ops.Attention):
    """On a GPU, IPEX's cache has the reference's layout."""

    def unsupported(self) -> str | None:
        if not self.device.card.has_subgroup_2d_block_io:
            return "Intel tests this attention only on cards with 2D block loads"
        if self.dtype == torch.float32:
            return "attention takes float16 or bfloat16"
        if self.block_size not in (16, 32, 64, 128):
            return "attention takes a KV cache with blocks of 16, 32, 64 or 128"
        if self.head_dim not in (64, 128, 256):  # others are padded by copying the cache each call
            return "attention takes heads of 64, 128 or 256"
        if self.alibi_slopes or (self.window is not None and not self.causal):
            return "attention takes neither ALiBi nor a window that looks ahead"
        return None

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        k, v = (x.unflatten(-1, (self.kv_heads, self.head_dim)) for x in (k, v))
        llm.modules.PagedAttention.reshape_and_cache_flash(k, v, *cache, slots)

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        rows = without_freed_blocks(self, rows)
        assert rows.block_tables is not None
        q = q.contiguous().view(-1, self.heads, self.head_dim)
        out = torch.empty_like(q)
        key_starts = functional.pad(rows.lengths.cumsum(0, dtype=torch.int32), (1, 0))
        behind, ahead = (-1, -1) if self.window is None else (self.window - 1, 0)
        llm.modules.PagedAttention.flash_attn_varlen_func(
            out,
            q,
            *cache,
            rows.query_starts,
            key_starts,
            max(end - start for start, end in pairwise(rows.host_query_starts)),
            max(rows.host_lengths),
            self.scale,
            self.causal,
            rows.block_tables.contiguous(),
            None,  # ALiBi. Releases insert arguments after it, so the rest go by keyword.
            window_size_left=behind,
            window_size_right=ahead,
            softcap=self.soft_cap or -1.0,
        )
        return out.flatten(1)


KERNELS = tuple(Kernel.__subclasses__())
