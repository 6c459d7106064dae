"""Gives sequences their slots in the state cache of recurrent layers, and keeps snapshots.

A state cannot be cut back as a KV cache can, but it is never overwritten either: each step writes
new slots. A snapshot is a slot that was written at the end of a block, and is kept under that
block's hash. Snapshots use only the slots that no sequence needs, and are evicted like blocks.
"""

from collections.abc import Iterable

from polyrail.core.scheduling.block_pool import BlockPool
from polyrail.core.scheduling.sequence import Chunk, Sequence, SequenceGroup

KEPT_BLOCK_ENDS = 2
"""Snapshots are kept at this many of the last block ends of a prompt, and of an output.

The next turn seldom repeats either to its last token, since a chat template rewrites the ends.
"""


class StateManager:
    def __init__(self, num_slots: int, block_size: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(num_slots)
        self._block_size, self._prefix_caching = block_size, prefix_caching

    def has_snapshot(self, block_hash: bytes) -> bool:
        return self.pool.find(block_hash) is not None

    def admit(self, group: SequenceGroup, num_cached: int, num_seen: int) -> None:
        """Starts the first sequence from a snapshot.

        An earlier sequence had the same first `num_seen` tokens, such as a system prompt. A third
        one is likely to follow, so that point gets a snapshot.
        """
        size, first = self._block_size, group.sequences[0]
        if num_cached:
            slot = self.pool.find(first.block_hashes[num_cached // size - 1])
            assert slot is not None
            self.pool.share([slot])
            first.states[num_cached] = slot
        last = (len(group.prompt.tokens) - 1) // size * size  # The last token must always run.
        group.lasting_snapshots = num_seen, *range(last, 0, -size)[:KEPT_BLOCK_ENDS]

    def reserve(self, sequence: Sequence, positions: Iterable[int]) -> int:
        """Takes slots for the states at these positions, while any are free. Returns how many."""
        count = 0
        for position in positions:
            if position not in sequence.states:
                if not self.pool.num_free:
                    break
                sequence.states[position] = self.pool.allocate()
            count += 1
        return count

    def reserve_snapshots(self, chunks: list[Chunk]) -> None:
        """Call it once every chunk of the step has the slot that it cannot do without."""
        for group, sequence, start, end in chunks if self._prefix_caching else ():
            if end - start > 1:
                wanted = *group.lasting_snapshots, end - end % self._block_size
                self.reserve(sequence, (at for at in wanted if start < at < end))

    def commit(self, group: SequenceGroup, sequence: Sequence, end: int) -> None:
        """Notes that the states up to `end` are computed, and lets go of those before it."""
        for position in sorted(at for at in sequence.states if at <= end):
            is_new = position > sequence.num_computed
            if is_new and self._prefix_caching and position % self._block_size == 0:
                self._keep_snapshot(group, sequence, position)
            if position < end:
                self.pool.release([sequence.states.pop(position)])

    def release_after(self, sequence: Sequence, position: int) -> None:
        later = [at for at in sequence.states if at > position]
        self.pool.release([sequence.states.pop(at) for at in later])

    def fork(self, parent: Sequence, child: Sequence) -> None:
        if position := parent.num_computed:
            child.states[position] = parent.states[position]
            self.pool.share(child.states.values())
        child.recent_snapshots = parent.recent_snapshots

    def _keep_snapshot(self, group: SequenceGroup, sequence: Sequence, position: int) -> None:
        key = group.block_hash(sequence, position // self._block_size - 1, self._block_size)
        if self.has_snapshot(key):
            return
        self.pool.cache(sequence.states[position], key)
        if position not in group.lasting_snapshots:
            # Otherwise one long output would evict the snapshots of every other conversation.
            recent = *sequence.recent_snapshots, key
            for replaced in recent[:-KEPT_BLOCK_ENDS]:
                self.pool.discard(replaced)
            sequence.recent_snapshots = recent[-KEPT_BLOCK_ENDS:]
