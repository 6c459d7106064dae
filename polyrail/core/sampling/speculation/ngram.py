"""N-gram speculation, or prompt lookup: the last few tokens may go on as they did before."""

from itertools import cycle
from weakref import WeakKeyDictionary

from polyrail.core.sampling.speculation.drafter import Draft, Drafter
from polyrail.core.scheduling.sequence import Sequence

SIZES = (6, 3, 2)
"""The n-gram sizes to match, best first. A match of one token is wrong too often."""


class LookupIndex:
    """Where each n-gram was last followed by another token. Each token is read once."""

    def __init__(self, source: list[int]) -> None:
        self.text = source.copy()
        self._source_length, self._read = len(source), 0
        self._after: dict[tuple[int, ...], int] = {}

    def find(self, tokens: list[int]) -> int | None:
        """Where in `text` the last n-gram of `tokens` was continued. They may only have grown."""
        text = self.text
        text += tokens[len(text) - self._source_length :]
        for position in range(self._read, len(text)):
            self._after.update(dict.fromkeys(self._ngrams_before(position), position))
        self._read = len(text)
        return next(filter(None, map(self._after.get, self._ngrams_before(len(text)))), None)

    def _ngrams_before(self, position: int) -> list[tuple[int, ...]]:
        return [tuple(self.text[position - size : position]) for size in SIZES if size <= position]


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, LookupIndex] = WeakKeyDictionary()

    def offer(self, draft: Draft, wanted: int) -> int:
        sequence = draft.state.sequence
        if sequence not in self._indexes:
            self._indexes[sequence] = LookupIndex(draft.group.prompt.source)
        return wanted if self._indexes[sequence].find(sequence.tokens) else 0

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            index = self._indexes[draft.state.sequence]
            position = index.find(draft.state.sequence.tokens)
            assert position is not None
            # A match so near the end that the text runs out is a pattern that repeats.
            for token in cycle(index.text[position : position + draft.max_tokens]):
                if not draft.add(token):
                    break
