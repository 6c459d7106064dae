"""The op contracts, served by the C++ kernels: allocate the outputs, then make the call."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.kernel import Kernel

SCRATCH_BLOCK_SIZE = 64


class Embed(Kernel, ops.Embed):
    def __call__(self, ids: Tensor, table: Tensor) -> Tensor:
        out = self.native.output(ids.shape[0], table.shape[1])
        self.call("embed", ids, table, out)
        return out


class Norm(Kernel, ops.Norm):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.float()

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, total = self.native.output(*x.shape), self.native.output(*x.shape)
        self.call("norm", x, residual, weight, bias, self.kind == "layer", self.eps, out, total)
        return out, total


class GroupedNorm(Kernel, ops.GroupedNorm):
    def __call__(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> Tensor:
        out, gates_input = self.native.output(*x.shape), self.gate == "before"
        self.call("grouped_norm", x, gate, gates_input, weight, self.group_size, self.eps, out)
        return out


class Activation(Kernel, ops.Activation):
    extensions = ("variant",)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.native.output(x.shape[0], self.output_width(x.shape[1]))
        self.call("activation", x, self.function, self.gated, out)
        return out


class Add(Kernel, ops.Add):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.native.output(*x.shape)
        self.call("add", x, y, out)
        return out


class Gate(Kernel, ops.Gate):
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        out = self.native.output(*x.shape)
        self.call("gate", x, gate, self.sigmoid, out)
        return out


class Concat(Kernel, ops.Concat):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.native.output(x.shape[0], x.shape[1] + y.shape[1])
        self.call("concat", x, y, out)
        return out


class Scale(Kernel, ops.Scale):
    def __call__(self, x: Tensor, row_factors: Tensor | None) -> Tensor:
        out = self.native.output(*x.shape)
        self.call("scale", x, row_factors, self.factor, self.soft_cap or 0, out)
        return out


class RopeAngles(Kernel, ops.RopeAngles):
    def __call__(self, positions: Tensor, frequencies: Tensor, stretches: Tensor | None) -> Tensor:
        out = self.native.output(positions.shape[0], 2 * frequencies.shape[0])
        self.call("rope_angles", positions, frequencies, stretches, self.amplitude, out)
        return out


class Rope(Kernel, ops.Rope):
    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        q_out, k_out = self.native.output(*q.shape), self.native.output(*k.shape)
        self.call("rope", q, k, angles, self.head_dim, self.interleaved, q_out, k_out)
        return q_out, k_out


class Attention(Kernel, ops.Attention):
    extensions = ("relative_reach", "prefixed", "int8_cache", "has_sinks", "latent_dim")

    @property
    def geometry(self) -> tuple[int | None, ...]:
        return self.kv_heads, self.head_dim, self.block_size, self.latent_dim or 0

    @property
    def layout(self) -> tuple[int | None, ...]:
        return *self.geometry, self.dtype == torch.bfloat16

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return blocks, self.native.calls.block_values(*self.geometry, self.int8_cache)

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self.call("write_kv", cache, *self.layout, k, v, slots)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        self.call("copy_blocks", cache, sources, targets)

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        variant = self.native.calls.AttentionVariant(
            self.scale, self.causal, self.window or 0, self.soft_cap or 0, self.alibi_slopes or ()
        )
        out = self.native.output(q.shape[0], q.shape[1] // self.head_dim * self.value_dim)
        sequences = rows.query_starts, rows.lengths, rows.block_tables
        prefixes = rows.prefixes if self.prefixed else None
        bias = None if self.relative_reach is None else rows.relative_bias
        assert (prefixes is not None) == self.prefixed
        assert (bias is None) == (self.relative_reach is None)
        extras = prefixes, bias, rows.sinks if self.has_sinks else None
        self.call("attention", cache, *self.layout, variant, q, *sequences, *extras, out)
        return out

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        """The kernel reads only the paged layout, so the keys go through a temporary cache."""
        paged = replace(self, block_size=SCRATCH_BLOCK_SIZE, int8_cache=False)
        blocks = [math.ceil(length / SCRATCH_BLOCK_SIZE) for length in rows.host_lengths]
        count, values = paged.cache_shape(sum(blocks))
        cache = self.native.output(count, values * self.dtype.itemsize // 4).view(self.dtype)
        tables, slots = self.indices(len(blocks), max(blocks)), self.indices(len(k))
        self.call("assign_blocks", rows.lengths, SCRATCH_BLOCK_SIZE, tables, slots)
        paged.write(cache, k, v, slots)
        return paged(q, cache, replace(rows, block_tables=tables))


class EditLogits(Kernel, ops.EditLogits):
    def __call__(self, logits: Tensor, places: Tensor, edits: Tensor) -> Tensor:
        out = self.native.output(*logits.shape)
        self.call("edit_logits", logits, places, edits, out)
        return out


class ApplyPenalties(Kernel, ops.ApplyPenalties):
    settings_dtype = torch.float64

    def copy_counts(self, counts: Tensor, copies: Tensor) -> None:
        self.call("copy_counts", counts, copies)

    def add_counts(self, counts: Tensor, additions: Tensor) -> None:
        self.call("add_counts", counts, additions)

    def __call__(self, logits: Tensor, counts: Tensor, settings: Tensor) -> Tensor:
        out = self.native.output(*logits.shape)
        self.call("apply_penalties", logits, counts, settings, out)
        return out


class Sample(Kernel, ops.Sample):
    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = self.indices(logits.shape[0])
        self.call("sample", logits, settings, tokens)
        return tokens


class Argmax(Kernel, ops.Argmax):
    def __call__(self, logits: Tensor) -> Tensor:
        tokens = self.indices(rows := logits.shape[0])
        self.call("sample", logits, _greedy_settings(1 << rows.bit_length())[:rows], tokens)
        return tokens


@cache
def _greedy_settings(rows: int) -> Tensor:
    return torch.zeros(rows, 5, dtype=torch.float32, device="cpu")


class LogProbs(Kernel, ops.LogProbs):
    def __call__(self, logits: Tensor, tokens: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, output = logits.shape[0], self.native.output
        chosen, top_ids, top_values = output(rows), self.indices(rows, k), output(rows, k)
        self.call("log_probs", logits, tokens, chosen, top_ids, top_values)
        return chosen, top_ids, top_values


class LogSoftmax(Kernel, ops.LogSoftmax):
    def __call__(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        out = self.native.output(*logits.shape)
        self.call("log_softmax", logits, temperatures, out)
        return out


class TopK(Kernel, ops.TopK):
    def __call__(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ids, values = self.indices(scores.shape[0], k), self.native.output(scores.shape[0], k)
        self.call("top_k", scores, ids, values)
        return ids, values


KERNELS = tuple(one for one in Kernel.__subclasses__() if one.__module__ == __name__)
