"""`no_repeat_ngram_size`: finds the tokens that would repeat an n-gram, reading each token once."""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

MODULUS = 2**127 - 1
BASE = secrets.randbelow(MODULUS)
"""Random, so that no prompt can be written to make two n-grams collide."""


class NgramIndex:
    """Maps a rolling hash of each run of n - 1 tokens to the tokens that have followed it."""

    def __init__(self, size: int, prompt: Sequence[int]) -> None:
        self._width, self._outgoing_factor = size - 1, pow(BASE, size - 1, MODULUS)
        self._hash = self._num_read = 0
        self._inherited: tuple[dict[int, Any], ...] = ()
        self._followers: dict[int, Any] = defaultdict(set)
        self._read(prompt, ())

    def branch(self) -> Self:
        """An index that goes on from this one, which must not change while the branch is in use."""
        child = copy(self)
        child._inherited = *self._inherited, self._followers
        # Frozen sets are replaced and not edited, so that a fork can share them.
        child._followers = defaultdict(frozenset)
        return child

    def fork(self) -> Self:
        """A copy of a branch, for another beam."""
        twin = copy(self)
        twin._followers = self._followers.copy()
        return twin

    def banned(self, tokens: Sequence[int], draft: Sequence[int]) -> list[int]:
        """`tokens` may only have grown since the last call. The draft is forgotten afterwards."""
        self._read(tokens, ())
        if draft:
            (index := self.branch())._read(tokens, draft)
        else:
            index = self
        layers = *index._inherited, index._followers
        return [token for layer in layers for token in layer.get(index._hash, ())]

    def _read(self, tokens: Sequence[int], draft: Sequence[int]) -> None:
        def token_at(position: int) -> int:
            return tokens[position] if position < len(tokens) else draft[position - len(tokens)]

        for position in range(self._num_read, len(tokens) + len(draft)):
            token, outgoing = token_at(position), 0
            if position >= self._width:
                self._followers[self._hash] |= {token}
                outgoing = token_at(position - self._width) * self._outgoing_factor
            self._hash = (self._hash * BASE + token - outgoing) % MODULUS
        self._num_read = len(tokens) + len(draft)
