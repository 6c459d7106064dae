"""The KV cache's groups, and how many blocks a request needs of them."""

import sys
from dataclasses import dataclass
from functools import cached_property
from math import ceil

from polyrail.models.cache_spec import CacheSpec


@dataclass(frozen=True)
class KVCacheConfig:
    """A cache group is a set of layers with one spec, for which a sequence has one block table.

    Groups have about as many layers each, so one pool of equal blocks serves them all.
    """

    groups: tuple[CacheSpec, ...]
    """A cross-attention group, of which there is one at most, comes last."""
    block_size: int
    num_blocks: int
    """In the pool. Each holds the KV of `block_size` tokens in the layers of one group."""
    is_prefix_lm: bool = False
    """Whether the model is a prefix LM."""
    num_states: int = 0
    """The slots of the state cache, if the model has recurrent layers."""
    longest_whole_span: int = 0
    """The most tokens of an image that have to be computed in one step."""

    @property
    def max_num_seqs(self) -> int:
        """A step reads one state of each sequence and writes another."""
        return self.num_states // 2 if self.num_states else sys.maxsize

    @cached_property
    def window_blocks(self) -> tuple[int, ...]:
        """For each self-attention group: how many blocks before its own a token may attend to."""
        return tuple(
            sys.maxsize
            if spec.kind == "full"
            else max(1, ceil((spec.window - 1) / self.block_size))
            for spec in self.groups
            if spec.kind != "cross_attention"
        )

    def blocks_needed(
        self, length: int, num_seqs: int = 1, shared: int = 0, source: int = 0, chunk: int = 1
    ) -> int:
        """The most blocks that sequences hold at once, on their way to `length` tokens each.

        They share their first `shared` tokens and an encoder's `source`, and each computes up to
        `chunk` tokens a step.
        """
        size, chunk = self.block_size, max(chunk, self.longest_whole_span)
        whole, written = ceil(length / size), 1 + ceil((chunk - 1) / size)
        unshared = whole - shared // size
        return ceil(source / size) + sum(
            min(whole, window + written) + (num_seqs - 1) * min(unshared, window + written)
            for window in self.window_blocks
        )
