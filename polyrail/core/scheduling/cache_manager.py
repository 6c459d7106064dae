"""Gives sequences their KV cache blocks: allocation, prefix caching, forks and copy on write.

A sliding-window group frees the blocks that have left the window. Their ids stay in the block
table, where no query attends to them, so a position's index in the table never changes.

Recurrent layers keep states instead, which a `StateManager` hands out along with the blocks.
"""

from collections import Counter
from collections.abc import Iterator
from math import ceil

from polyrail.core.scheduling.block_pool import BlockPool
from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.core.scheduling.sequence import BlockTable, Chunk, Sequence, SequenceGroup
from polyrail.core.scheduling.state_manager import StateManager


class CacheManager:
    def __init__(self, config: KVCacheConfig, prefix_caching: bool) -> None:
        self.config, self.pool = config, BlockPool(config.num_blocks)
        self._prefix_caching = prefix_caching
        self._block_size, self._window_blocks = config.block_size, config.window_blocks
        self.states: StateManager | None = None
        if config.num_states:
            self.states = StateManager(config.num_states, config.block_size, prefix_caching)

    def find_prefix(self, group: SequenceGroup, limit: int) -> int:
        """How many of the first sequence's tokens it need not compute, up to `limit`."""
        return self._find_prefix(group, limit, self.states)

    def _find_prefix(self, group: SequenceGroup, limit: int, states: StateManager | None) -> int:
        """The prefix must be cached in every group, and end in a snapshot if there are `states`."""
        if group.logits_from is not None:
            limit = min(limit, group.logits_from)
        num_blocks = limit // self._block_size if self._prefix_caching else 0
        found, first_usable = 0, 1
        for index in range(num_blocks):
            block_hash = group.block_hash(group.sequences[0], index, self._block_size)
            for cache_group, window in enumerate(self._window_blocks):
                if self.pool.find((cache_group, block_hash)) is None:
                    # A hit must be long enough for the missing block to have left the window.
                    first_usable = max(first_usable, index + 1 + window)
            if first_usable > num_blocks:
                break
            if index + 1 >= first_usable and (not states or states.has_snapshot(block_hash)):
                found = (index + 1) * self._block_size
        return found if found >= group.prompt.bidirectional else 0

    def can_admit(self, group: SequenceGroup, num_cached: int, chunk: int) -> bool:
        """Whether the free blocks suffice for all the tokens that the group has now."""
        length = max(len(sequence.tokens) for sequence in group.sequences)
        sizes = len(group.sequences), group.shared_prefix_len, len(group.prompt.source), chunk
        num_forks = group.num_seqs - len(group.sequences)  # each beam soon needs blocks of its own
        needed = self.config.blocks_needed(length, *sizes) + num_forks * len(self._window_blocks)
        cached = (block for blocks in self._cached_blocks(group, num_cached) for block in blocks)
        return needed - sum(block in self.pool.ref_counts for block in cached) <= self.pool.num_free

    def admit(self, group: SequenceGroup, num_cached: int) -> None:
        """Gives the first sequence its cached prefix, and blocks for the encoder's output."""
        first = group.sequences[0]
        if self.states:
            self.states.admit(group, num_cached, self._find_prefix(group, len(first.tokens), None))
        first.num_computed = first.num_scheduled = num_cached
        for blocks in self._cached_blocks(group, num_cached):
            self.pool.share(blocks)
            # Entries before the window only have to name a block that has been written.
            padding = blocks[:1] * (num_cached // self._block_size - len(blocks))
            first.block_tables.append(padding + blocks)
        if source := group.prompt.source:
            first.block_tables.append(self._new_blocks(ceil(len(source) / self._block_size)))

    def allocate(self, chunks: list[Chunk], copies: list[tuple[int, int]]) -> bool:
        """Gives all the chunks blocks to write to, or changes nothing if the pool has too few."""
        size, pool = self._block_size, self.pool
        growing = [chunk for chunk in chunks if chunk.end > chunk.sequence.num_writable]
        if growing and self._count_new_blocks(growing) > pool.num_free:
            return False
        if self.states:
            if len(chunks) > self.states.pool.num_free:
                return False
            for chunk in chunks:
                self.states.reserve(chunk.sequence, [chunk.end])
        for _, sequence, start, end in growing:
            for cache_group in range(len(self._window_blocks)):
                table = sequence.block_tables[cache_group]
                if start % size and pool.ref_counts[table[-1]] > 1:
                    copies.append((table[-1], pool.allocate()))
                    pool.release(table[-1:])
                    sequence.block_tables[cache_group] = (*table[:-1], copies[-1][1])
            self._grow(sequence, end)
        return True

    def allocate_lookahead(self, sequence: Sequence, num_tokens: int) -> int:
        """Reserves slots for draft tokens after a scheduled sequence. Returns how many fit."""
        known = len(sequence.tokens)
        num_blocks = len(sequence.block_tables[0]) + self.pool.num_free // len(self._window_blocks)
        num_tokens = min(num_tokens, num_blocks * self._block_size - known)
        if self.states:  # Any draft token may be the last that is accepted, so each needs a state.
            num_tokens = self.states.reserve(sequence, range(known + 1, known + num_tokens + 1))
        self._grow(sequence, known + num_tokens)
        return num_tokens

    def commit(self, group: SequenceGroup, sequence: Sequence, end: int) -> None:
        """Notes that the KV up to `end` is computed: caches full blocks, and slides the windows."""
        size = self._block_size
        before, after = sequence.num_computed // size, end // size
        if self.states:
            self.states.commit(group, sequence, end)
        sequence.num_computed = end
        if before == after:
            return
        for cache_group, window in enumerate(self._window_blocks):
            table = sequence.block_tables[cache_group]
            for index in range(before, after) if self._prefix_caching else ():
                key = cache_group, group.block_hash(sequence, index, size)
                self.pool.cache(table[index], key)
            self.pool.release(table[max(0, before - window) : max(0, after - window)])

    def rollback(self, sequence: Sequence) -> None:
        """Frees the blocks that were reserved for draft tokens which were then rejected."""
        kept = ceil(sequence.num_computed / self._block_size)
        for cache_group in range(len(self._window_blocks)):
            table = sequence.block_tables[cache_group]
            self.pool.release(table[kept:])
            sequence.block_tables[cache_group] = table[:kept]
        if self.states:
            self.states.release_after(sequence, sequence.num_computed)
        sequence.num_scheduled = sequence.num_computed
        sequence.num_writable = kept * self._block_size

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares the parent's blocks. Whichever writes to a shared block copies it."""
        child.block_tables = parent.block_tables.copy()
        child.num_computed = child.num_scheduled = parent.num_computed
        parent.num_writable = 0
        if self.states:
            self.states.fork(parent, child)
        for blocks in self.held_blocks(child):
            self.pool.share(blocks)

    def free(self, sequence: Sequence) -> None:
        for blocks in self.held_blocks(sequence):
            self.pool.release(blocks)
        if self.states:
            self.states.release_after(sequence, 0)
        sequence.block_tables = []
        sequence.num_computed = sequence.num_scheduled = sequence.num_writable = 0

    def held_blocks(self, sequence: Sequence) -> Iterator[BlockTable]:
        """For each cache group, the blocks that the sequence holds a reference to."""
        current = sequence.num_computed // self._block_size
        for table, window in zip(sequence.block_tables, self._window_blocks, strict=False):
            yield table[max(0, current - window) :]
        yield from sequence.block_tables[len(self._window_blocks) :]

    def _cached_blocks(self, group: SequenceGroup, num_cached: int) -> Iterator[BlockTable]:
        end, hashes = num_cached // self._block_size, group.sequences[0].block_hashes
        for cache_group, window in enumerate(self._window_blocks):
            found = (self.pool.find((cache_group, one)) for one in hashes[:end][-window:])
            yield tuple(block for block in found if block is not None)

    def _count_new_blocks(self, chunks: list[Chunk]) -> int:
        size, num_groups = self._block_size, len(self._window_blocks)
        added = sum(ceil(end / size) - len(one.block_tables[0]) for _, one, _, end in chunks)
        partial = [one.block_tables[:num_groups] for _, one, start, _ in chunks if start % size]
        if not partial:
            return added * num_groups
        # Each writer of a shared block copies it, except the last of its holders.
        writers = Counter(table[-1] for tables in partial for table in tables)
        copied = sum(min(n, self.pool.ref_counts[block] - 1) for block, n in writers.items())
        return added * num_groups + copied

    def _grow(self, sequence: Sequence, length: int) -> None:
        tables = sequence.block_tables
        if (missing := ceil(length / self._block_size) - len(tables[0])) > 0:
            for cache_group in range(len(self._window_blocks)):
                tables[cache_group] += self._new_blocks(missing)
        sequence.num_writable = len(tables[0]) * self._block_size

    def _new_blocks(self, count: int) -> BlockTable:
        return tuple([self.pool.allocate() for _ in range(count)])
