"""Paged attention: the writes to the KV cache, and decoding."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.gpu.entry_points import ABSENT, BLOCK_THREADS, Matrix
from polyrail.devices.kernels.gpu.kernel import Kernel, ceil_div, next_power_of_two, width_argument
from polyrail.devices.kernels.gpu.rowwise import Move, rope_and_write

Attend = Callable[[Tensor, Tensor, ops.AttentionMetadata], Tensor]

LANE_DEPTH = 8
"""The values of a head that one lane holds."""
WIDEST_HEAD = 32 * LANE_DEPTH
MOST_HEADS_IN_BLOCK = 4
CHUNK_KEYS = 64
"""The fewest keys that are worth a thread block."""
BUSY_BLOCKS = 1024, 512, 2048
"""Decoding splits a step's keys among about this many thread blocks. The first is the default."""
MOST_SPLITS_A_SEQUENCE = 64
"""On average over a step. Merging a sequence's splits is serial, so more would cost time."""
MOST_COPY_BLOCKS = 64


class Attention(Kernel, ops.Attention):
    """Steps with prefill chunks fall back. Decoding uses this kernel or Triton's, as tuned."""

    # A decoding query sees every key, whatever the prefix. Both prefill fallbacks implement these
    # extensions too.
    extensions = ("relative_reach", "prefixed")

    def unsupported(self) -> str | None:
        if self.block_size is None:
            return "no kernel for attention without a KV cache"
        if self.head_dim > WIDEST_HEAD:
            return f"heads of {self.head_dim} are wider than {WIDEST_HEAD}"
        return super().unsupported()

    def step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: Tensor | None,
        cache: Tensor,
        rows: ops.AttentionMetadata,
    ) -> Tensor:
        if self.rope is None or angles is None:
            return super().step(q, k, v, angles, cache, rows)
        assert rows.slots is not None
        tokens, width = k.shape[0], self.heads * self.head_dim
        turned = self.output(tokens, width)
        keys, values = self._stores(cache, k, v)
        rope_and_write(
            self,
            self.head_dim,
            q=(self.matrix(q, tokens, width), self.matrix(turned, tokens, width)),
            k=keys,
            v=values,
            slots=self.matrix(rows.slots, tokens, dtype=torch.int32),
            angles=self.matrix(angles, tokens, self.rope.rotary_dim, dtype=torch.float32),
            interleaved=self.rope.interleaved,
        )
        return self(turned, cache, rows)

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        keys, values = self._stores(cache, k, v)
        mapping = self.matrix(slots, k.shape[0], dtype=torch.int32)
        rope_and_write(self, self.head_dim, k=keys, v=values, slots=mapping)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        assert self.block_size is not None
        keys, values = self._keys_and_values(cache, slots_in_row=self.block_size)
        copies, pack_width = len(sources), self.pack_width(keys, values)
        self.launch(
            f"CopyBlocks<{width_argument(pack_width)}>",
            (copies, min(ceil_div(keys.columns, BLOCK_THREADS * pack_width), MOST_COPY_BLOCKS)),
            *(*keys, *values),
            *self.matrix(sources, copies, dtype=torch.int32),
            *self.matrix(targets, copies, dtype=torch.int32),
        )

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        sequences = rows.lengths.shape[0]
        if q.shape[0] > sequences:
            return self._for_prompts[1](q, cache, rows)
        batch = next_power_of_two(sequences)
        if batch not in self._decoders:
            self._decoders[batch] = self._subject(batch), self._candidates(batch)
        subject, candidates = self._decoders[batch]
        own = next(label for label in candidates if label != "triton")
        attend: Attend = self.device.tuner.choose(
            subject, candidates, lambda candidate: candidate(q, cache, rows), own
        )
        return attend(q, cache, rows)

    def _subject(self, batch: int) -> str:
        heads = f"{self.heads} heads of {self.head_dim} over {self.kv_heads}"
        window = f", a window of {self.window}" if self.window else ""
        return (
            f"the kernel for decode attention ({ops.dtype_name(self.dtype)}, {heads}, "
            f"blocks of {self.block_size}{window}, up to {batch} sequences)"
        )

    def _candidates(self, batch: int) -> dict[str, Attend]:
        group = self.heads // self.kv_heads
        blocks_a_split = self.kv_heads * ceil_div(group, MOST_HEADS_IN_BLOCK)
        own: dict[str, Attend] = {}
        for blocks in BUSY_BLOCKS:
            splits = min(ceil_div(blocks, blocks_a_split), MOST_SPLITS_A_SEQUENCE * batch)
            own[f"{self.target.toolchain} with {splits} splits"] = partial(self._decode, splits)
        provider, attend = self._for_prompts
        if provider != "triton":  # the reference cannot be captured
            return own
        # This kernel's arithmetic grows with the heads that share a key, and it reads the keys
        # again for every few heads. Triton's gives up to 16 heads to the tensor cores at once.
        if self.triton_uses_tensor_cores and group >= MOST_HEADS_IN_BLOCK:
            return {provider: attend} | own
        return own | {provider: attend}

    def _decode(self, splits: int, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        """The kernel shares the `splits` among the sequences, in proportion to their lengths."""
        assert self.block_size is not None
        assert rows.block_tables is not None
        sequences, table_width = rows.lengths.shape[0], rows.block_tables.shape[-1]
        width, group = self.heads * self.head_dim, self.heads // self.kv_heads
        splits = min(splits, sequences * ceil_div(table_width * self.block_size, CHUNK_KEYS))
        pieces = sequences + splits
        results = self.output(pieces * self.heads, self.head_dim + 2, dtype=torch.float32)
        spans, out = self.output(sequences, 2, dtype=torch.int32), self.output(sequences, width)
        keys, values = self._keys_and_values(cache)
        fields = (
            *(*self.matrix(q, sequences, width), *keys, *values),
            *self.matrix(rows.block_tables, sequences, table_width, dtype=torch.int32),
            self.matrix(rows.lengths, sequences, dtype=torch.int32).data,
            self.matrix(self._slopes, self.heads, dtype=torch.float32).data,
            *self._relative_bias(rows),
            *self.matrix(results, *results.shape, dtype=torch.float32),
            spans.data_ptr(),
            *self.matrix(out, sequences, width),
            *(self.heads, group, self.head_dim, self.block_size, self.window or 0, splits),
            next_power_of_two(ceil_div(self.head_dim, LANE_DEPTH)),  # the lanes that share a key
            *(self.scale, self.soft_cap or 0),
        )
        pack_width = self.pack_width(keys, values, runs=(self.head_dim,))
        heads = 1 if pack_width == 1 else min(next_power_of_two(group), MOST_HEADS_IN_BLOCK)
        grid = self.kv_heads * ceil_div(group, heads), pieces
        self.launch(f"Attend<{width_argument(pack_width)}, {heads}>", grid, *fields)
        self.launch("Merge", (sequences, self.heads), *fields)
        return out

    def _stores(self, cache: Tensor, k: Tensor, v: Tensor) -> tuple[Move, Move]:
        keys, values = self._keys_and_values(cache)
        shape = k.shape[0], keys.columns
        return (self.matrix(k, *shape), keys), (self.matrix(v, *shape), values)

    def _keys_and_values(self, cache: Tensor, slots_in_row: int = 1) -> tuple[Matrix, Matrix]:
        """Describes the halves of the cache without making views, which are slow to make."""
        shape = self.cache_shape(cache.shape[1])
        if cache.shape != shape or not cache.is_contiguous():
            raise ValueError("attention needs a contiguous cache, shaped by its `cache_shape`.")
        self.require(cache, shape, self.dtype)
        rows = shape[1] * shape[2] // slots_in_row
        columns = slots_in_row * self.kv_heads * self.head_dim
        keys = cache.data_ptr()
        values = keys + rows * columns * self.dtype.itemsize
        return Matrix(keys, columns, rows, columns), Matrix(values, columns, rows, columns)

    def _relative_bias(self, rows: ops.AttentionMetadata) -> Matrix:
        if self.relative_reach is None:
            return ABSENT
        assert rows.relative_bias is not None
        return self.matrix(rows.relative_bias, 2 * self.relative_reach + 1, self.heads)

    @cached_property
    def _slopes(self) -> Tensor | None:
        slopes = self.alibi_slopes
        return None if slopes is None else self.device.upload(slopes, torch.float32)

    @cached_property
    def _decoders(self) -> dict[int, tuple[str, dict[str, Attend]]]:
        """The tuner's subject and candidates, for each size of batch that has been met."""
        return {}

    @property
    def provider(self) -> str:
        """This kernel's provider, followed by the provider for prefill."""
        if self.unsupported():
            return self.target.toolchain
        return f"{self.target.toolchain}+{self._for_prompts[0]}"

    @cached_property
    def _for_prompts(self) -> tuple[str, Attend]:
        return self.fallback_for(ops.Attention, "attention over prompts")
