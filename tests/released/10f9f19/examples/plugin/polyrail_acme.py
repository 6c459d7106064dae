"""A whole device plugin. Its "card" is the host, so that it runs anywhere.

pip install ./examples/plugin
polyrail devices --check acme
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from polyrail import ops
from polyrail.devices import Device, Probe, hookimpl


class Norm(ops.Norm):
    """The simplest kind of kernel: it says what it cannot do, and overrides one method."""

    provider = "acme"

    def unsupported(self) -> str | None:
        return None if self.kind == "rms" else "only RMSNorm has a kernel"

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        y = functional.rms_norm(total.float(), [self.width], weight.float(), self.eps)
        return (y if bias is None else y + bias).to(x.dtype), total


class Attention(ops.Attention):
    """Keeps a head's keys together, and its values after them.

    The layout is private to these methods, so the scheduler and the models need not know it.
    """

    provider = "acme"
    extensions = ("prefixed",)  # an op that uses any other one falls back

    def unsupported(self) -> str | None:
        if self.block_size is None:
            return "it needs a KV cache"
        if self.window or self.soft_cap or self.alibi_slopes or not self.causal:
            return "only plain causal attention has a kernel"
        return None

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        assert self.block_size is not None
        return blocks, self.kv_heads, 2, self.block_size, self.head_dim

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        block_size = cache.shape[3]
        pairs = torch.stack([x.unflatten(1, (self.kv_heads, -1)) for x in (k, v)], dim=2)
        cache[slots // block_size, :, :, slots % block_size] = pairs.to(cache.dtype)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        cache[targets] = cache[sources]

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.Rows) -> Tensor:
        assert rows.block_tables is not None
        spans = pairwise(rows.host_query_starts)
        prefixes = rows.prefixes if self.prefixed else torch.zeros_like(rows.lengths)
        assert prefixes is not None
        sequences = zip(spans, rows.block_tables, rows.host_lengths, prefixes, strict=True)
        outputs = [
            self._attend_one(q[start:end], cache, table, length, prefix)
            for (start, end), table, length, prefix in sequences
        ]
        return torch.cat(outputs).to(q.dtype)

    def _attend_one(
        self, q: Tensor, cache: Tensor, table: Tensor, length: int, prefix: Tensor
    ) -> Tensor:
        blocks = cache[table[: -(-length // cache.shape[3])]]
        # Slots past the length were never written, and may hold NaN.
        k, v = blocks.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length].float()
        heads = q.unflatten(1, (self.heads, -1)).transpose(0, 1).float()
        # The queries are the last of the sequence's positions.
        visible = q.new_ones(len(q), length, dtype=torch.bool).tril(length - len(q))
        visible |= torch.arange(length, device=q.device) < prefix
        out = functional.scaled_dot_product_attention(
            heads, k, v, visible, scale=self.scale, enable_gqa=True
        )
        return out.transpose(0, 1).flatten(1)


class Acme(Device):
    name = "acme"
    contract_version = 1
    priority = -1  # below the CPU, so `auto` passes it over. Real hardware keeps the default.

    description = "an imaginary card"
    torch_device = torch.device("cpu")
    dtypes = (torch.float32, torch.bfloat16)
    block_size = 32
    collective_backend = "gloo"

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, cls.description)

    def free_memory(self) -> int:
        return 2 * 2**30

    def kernels(self) -> Sequence[type[ops.Op]]:
        return [Norm, Attention]


@hookimpl
def polyrail_device() -> type[Device]:
    return Acme
