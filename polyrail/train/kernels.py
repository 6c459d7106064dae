"""Training's versions of three ops. All other ops train with their torch reference."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops


@dataclass(frozen=True, kw_only=True)
class Linear(ops.Linear):
    """Multiplies in `dtype`, though a weight that is trained is kept in float32."""

    extensions = ("variant",)

    adapter: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes the layer's input and output, and returns the output with the LoRA term added."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        y = functional.linear(x, weight.to(self.dtype), bias)
        if self.adapter:
            y = self.adapter(x, y)
        return y if self.activation is None else self.activation(y)


class Experts(ops.Experts):
    extensions = ("routed_outside", "biased", "variant")

    def _weights_of(self, up: Tensor, down: Tensor) -> Callable[[int], tuple[Tensor, Tensor]]:
        return super()._weights_of(up.to(self.dtype), down.to(self.dtype))


class Attention(ops.Attention):
    """torch's fused attention, called without padding. It does not store the score matrix."""

    extensions = ("latent_dim",)

    def unsupported(self) -> str | None:
        biased = self.soft_cap is not None or self.alibi_slopes is not None
        return "its scores are capped or biased" if biased else None

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        v = k if self.latent_dim else v
        queries = (end - start for start, end in pairwise(rows.host_query_starts))
        # Adjacent sequences of equal length, as in pretraining, are batched into one call.
        shapes = groupby(zip(queries, rows.host_lengths, strict=True))
        runs = [(len(list(alike)), *shape) for shape, alike in shapes]
        q_sizes, sizes = ([run[0] * run[at] for run in runs] for at in (1, 2))
        pieces = zip(runs, q.split(q_sizes), k.split(sizes), v.split(sizes), strict=True)
        return torch.cat([self._attend_batch(*run, *qkv) for run, *qkv in pieces])

    def _attend_batch(self, count: int, queries: int, length: int, *qkv: Tensor) -> Tensor:
        q, k, v = (
            x.reshape(count, len(x) // count, -1, self.head_dim).transpose(1, 2) for x in qkv
        )
        # Not every backend's fused kernel takes grouped heads.
        k, v = (x.repeat_interleave(self.heads // self.kv_heads, dim=1) for x in (k, v))
        mask, earlier, window = None, length - queries, self.window or length
        if earlier or length > window:
            mask = q.new_ones(queries, length, dtype=torch.bool)
            mask = mask.tril(earlier).triu(earlier + 1 - window)
        out = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale
        )
        return out[..., -self.value_dim :].transpose(1, 2).reshape(count * queries, -1)


KERNELS = (Linear, Experts, Attention)
