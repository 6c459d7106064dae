"""The KV cache's blocks, with their reference counts and the prefix cache's index."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Reversible


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts: dict[int, int] = {}
        """Only the blocks that are in use have an entry."""
        self._first_untouched = 0
        self._uncached: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.ref_counts)

    def allocate(self) -> int:
        """Prefers memory that was touched before, and evicts a cached block only if it must."""
        if self._uncached:
            block = self._uncached.pop()
        elif self._first_untouched < self.num_blocks:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def cache(self, block: int, key: Hashable) -> None:
        """Offers a full block, whose KV is computed, to later sequences."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def discard(self, key: Hashable) -> None:
        """Takes a block out of the prefix cache, so that it is reused before any is evicted."""
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._uncached.append(block)

    def discard_all(self) -> None:
        for key in list(self._block_of):
            self.discard(key)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, blocks: Reversible[int]) -> None:
        """The last is evicted first, since a cached prefix is useless without its start."""
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            del self.ref_counts[block]
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._uncached.append(block)
