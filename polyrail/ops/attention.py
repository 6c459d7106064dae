import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from polyrail.ops.base import Op, extension
from polyrail.ops.rope import Rope

SLOT_ALIGNMENT = 16  # bytes, the widest load of an accelerator

Reader = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps indices to their keys and values, each [*indices, kv_heads, head_dim]."""


@dataclass
class AttentionMetadata:
    """Describes how the flattened tokens of a step divide into sequences.

    A sequence's queries are its last positions. A captured graph keeps this object, so its tensors
    and lists are refilled in place before each replay.
    """

    query_starts: Tensor
    """[sequences + 1]: each sequence's first row, then the number of rows."""
    lengths: Tensor
    """[sequences]: how many keys each sequence has, this step's included."""
    host_query_starts: list[int]
    host_lengths: list[int]
    block_tables: Tensor | None = None
    """[sequences, blocks]: the cache block that holds each `block_size` positions of a sequence.

    Every entry is a valid block id, but two kinds are stale: those past the sequence's length, and
    those wholly before the sliding window of the sequence's first query in this step. A stale
    entry's block may belong to another sequence and hold anything, NaN included, so it must not
    affect the output. A softmax weight of zero is not enough, because zero times NaN is NaN.
    """
    slots: Tensor | None = None
    """[tokens]: the slot mapping. A token's KV is stored at `block * block_size + offset`."""
    prefixes: Tensor | None = None
    """[sequences]: how many leading keys every query may see, if the op is `prefixed`."""
    relative_bias: Tensor | None = None
    """[2 * relative_reach + 1, heads], in the activation dtype, if the op has `relative_reach`."""
    sinks: Tensor | None = None
    """Float32 [heads], if the op `has_sinks`."""
    state_sources: Tensor | None = None
    """[sequences]: for recurrent ops, the slot of each sequence's state before this step."""
    state_targets: Tensor | None = None
    """[tokens]: the slot that gets the state after each token. No slot is a source as well."""


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Paged attention over sequences of different lengths. It alone knows the KV cache's layout."""

    name = "attention"
    # The reference reads the lengths on the host to choose its shapes.
    capturable = False

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool = True
    window: int | None = None
    """The sliding window: a query sees no key that is this many positions behind it, or more.

    Blocks that have left the window are freed. See `AttentionMetadata.block_tables`.
    """
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    """Per head: `slope * (key position - query position)` is added to the scores."""
    relative_reach: int | None = extension(None)
    """The largest distance that has a relative position bias of its own, as in T5.

    Row `reach + (key position - query position)` of the bias is added to a score. Greater distances
    use the first or the last row.
    """
    prefixed: bool = extension(False)
    """Prefix-LM attention: each sequence starts with a prefix that is not masked causally.

    A prefill chunk never ends inside the prefix.
    """
    has_sinks: bool = extension(False)
    """Whether each head has an attention sink: a logit that joins the softmax, and has no value."""
    latent_dim: int | None = extension(None)
    """For latent attention (MLA): a value is the last `latent_dim` elements of its key.

    Only keys are cached, so `v` is not read. Each head of the output is `latent_dim` wide.
    """
    block_size: int | None = None
    """Tokens in a cache block. None where there is no cache: in encoders and in training."""
    int8_cache: bool = extension(False)
    """Whether the KV cache is quantised to int8 by `round_heads`. `uncached` ignores this."""
    rope: Rope | None = None
    """The RoPE that `step` applies. A kernel may fuse it with the write, or call this bound op."""

    def step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: Tensor | None,
        cache: Tensor,
        rows: AttentionMetadata,
    ) -> Tensor:
        """Applies RoPE, writes the new keys and values to the cache, and then attends."""
        assert rows.slots is not None
        q, k = self.turn(q, k, angles)
        self.write(cache, k, v, rows.slots)
        return self(q, cache, rows)

    def turn(self, q: Tensor, k: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor]:
        return (q, k) if self.rope is None or angles is None else self.rope(q, k, angles)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.int8 if self.int8_cache else self.dtype

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        """The shape of one layer's cache, which starts uninitialised and holds `cache_dtype`."""
        assert self.block_size is not None
        slots = 1 if self.latent_dim else 2, blocks, self.block_size
        if self.int8_cache:
            used = self.kv_heads * (self.head_dim + torch.float32.itemsize)
            return *slots, math.ceil(used / SLOT_ALIGNMENT) * SLOT_ALIGNMENT
        return *slots, self.kv_heads, self.head_dim

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Stores keys and values, each [tokens, kv_heads * head_dim]."""
        new = torch.stack([k] if self.latent_dim else [k, v]).unflatten(-1, (self.kv_heads, -1))
        stored, scales = self._by_slot(cache)
        if scales is not None:
            new, scales[:, slots.long()] = round_heads(new)
        stored[:, slots.long()] = new.to(cache.dtype)

    def copy_blocks(self, cache: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copies whole blocks. No block is both a source and a target."""
        cache[:, targets.long()] = cache[:, sources.long()]

    def __call__(self, q: Tensor, cache: Tensor, rows: AttentionMetadata) -> Tensor:
        """[tokens, heads * head_dim] -> [tokens, heads * value_dim], once the keys are written."""
        assert self.block_size is not None
        assert rows.block_tables is not None
        position = torch.arange(max(rows.host_lengths), device=q.device)
        blocks = rows.block_tables[:, position // self.block_size]
        slots = blocks * self.block_size + position % self.block_size
        return self._attend(q, partial(self._read, cache), slots, rows)

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: AttentionMetadata) -> Tensor:
        """Attends without a cache. `k` and `v` hold each sequence's `lengths` keys in turn."""
        position = torch.arange(max(rows.host_lengths), device=q.device)
        key_starts = rows.lengths.cumsum(0) - rows.lengths
        key_rows = (key_starts[:, None] + position).clamp(max=len(k) - 1)
        k, v = (x.unflatten(-1, (self.kv_heads, -1)) for x in (k, k if self.latent_dim else v))
        return self._attend(q, lambda index: (k[index], v[index]), key_rows, rows)

    def _by_slot(self, cache: Tensor) -> tuple[Tensor, Tensor | None]:
        """Views the cache as keys and values, [2, slots, kv_heads, head_dim], and their scales.

        Only an int8 cache has scales, one for each head. They follow the codes within each slot.
        """
        slots = cache.flatten(1, 2)
        if not self.int8_cache:
            return slots, None
        codes = slots[..., : self.kv_heads * self.head_dim].unflatten(-1, (self.kv_heads, -1))
        return codes, slots.view(torch.float32)[..., -self.kv_heads :]

    def _read(self, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        stored, scales = self._by_slot(cache)
        found = stored[:, slots] if scales is None else stored[:, slots] * scales[:, slots, :, None]
        return found[0], found[-1]

    def _attend(self, q: Tensor, read: Reader, key_rows: Tensor, rows: AttentionMetadata) -> Tensor:
        """`key_rows[sequence, position]` is what `read` takes."""
        spare_row = len(q)  # the results of padding queries are written here and dropped
        out = q.new_zeros(len(q) + 1, self.heads * self.value_dim)
        for members, most_queries in _similar_sequences(rows):
            chosen = torch.tensor(members, device=q.device)
            start, end = rows.query_starts[chosen, None], rows.query_starts[chosen + 1, None]
            padded_rows = start + torch.arange(most_queries, device=q.device)
            query_rows = torch.minimum(padded_rows, end - 1)
            lengths = rows.lengths[chosen, None]
            index = key_rows[chosen, : max(rows.host_lengths[member] for member in members)]
            positions = lengths - end + query_rows
            padded = self._padded(q[query_rows], *read(index), positions, rows, chosen)
            out = out.index_put((torch.where(padded_rows < end, padded_rows, spare_row),), padded)
        return out[:spare_row]

    def _padded(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_positions: Tensor,
        rows: AttentionMetadata,
        chosen: Tensor,
    ) -> Tensor:
        """Indices: b sequence, q query, k key, h KV head, g head within its group, d depth."""
        key_positions = torch.arange(k.shape[1], device=q.device)
        present = key_positions < rows.lengths[chosen, None]
        ahead = (key_positions - query_positions[..., None])[:, None, None]
        visible = present[:, None, None, None]
        if self.prefixed:
            assert rows.prefixes is not None
            in_prefix = key_positions < rows.prefixes[chosen, None]
            visible = visible & ((ahead <= 0) | in_prefix[:, None, None, None])
        elif self.causal:
            visible = visible & (ahead <= 0)
        if self.window is not None:
            visible = visible & (ahead > -self.window)
            present = present & (key_positions > query_positions[:, :1] - self.window)
        # Unwritten slots and freed blocks may hold NaN, which a weight of zero would not hide.
        k, v = (x.float().masked_fill(~present[..., None, None], 0) for x in (k, v))

        grouped = q.float().unflatten(-1, (self.kv_heads, -1, self.head_dim))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k) * self.scale
        if self.soft_cap is not None:
            scores = torch.tanh(scores / self.soft_cap) * self.soft_cap
        if self.alibi_slopes is not None:
            slopes = torch.tensor(self.alibi_slopes, device=q.device)
            scores = scores + slopes.view(self.kv_heads, -1, 1, 1) * ahead
        if (reach := self.relative_reach) is not None:
            assert rows.relative_bias is not None
            bias = rows.relative_bias[ahead[:, 0, 0].clamp(-reach, reach) + reach].float()
            scores = scores + bias.permute(0, 3, 1, 2).unflatten(1, (self.kv_heads, -1))
        scores = scores.masked_fill(~visible, -torch.inf)
        weights, v = scores.softmax(-1), v[..., -self.value_dim :]
        if self.has_sinks:
            assert rows.sinks is not None
            sinks = rows.sinks.view(self.kv_heads, -1, 1, 1)
            weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2).to(q.dtype)


def round_heads(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises [..., head_dim] to int8 codes from -127 to 127, with a float32 scale per head.

    Each head is rounded by itself, so its bits do not depend on the batch. Ties go to the even
    code.
    """
    scales = x.float().abs().amax(-1) * (1 / 127)
    codes = x / scales.clamp(min=torch.finfo(torch.float32).tiny)[..., None]
    return codes.round().to(torch.int8), scales


def _similar_sequences(rows: AttentionMetadata) -> list[tuple[list[int], int]]:
    """Groups sequences whose query counts are within a factor of two, with each largest count.

    Each group is padded separately, because padding all the decoding sequences of a step to the
    length of one long prompt would take gigabytes.
    """
    counts = [end - start for start, end in pairwise(rows.host_query_starts)]
    classes = defaultdict(list)
    for sequence, count in enumerate(counts):
        classes[(count - 1).bit_length()].append(sequence)
    return [(members, max(counts[member] for member in members)) for members in classes.values()]
