"""Who holds which blocks of the KV cache, and which idle blocks are worth finding again."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: dict[int, int] = {}
        self._never_used = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def allocate(self) -> int:
        """Memory that was touched before goes first, and cached blocks go last."""
        if self._blank:
            block = self._blank.pop()
        elif self._never_used < self.total:
            block = self._never_used
            self._never_used += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block, whose KV is computed, to later sequences."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        """Empties the list, from its end: a prefix is of use only while its start is cached."""
        while blocks:
            block = blocks.pop()
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
