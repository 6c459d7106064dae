"""Follows one output through a compiled grammar, and bans the tokens that would leave it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from polyrail.errors import first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher

UNSPELLABLE = "allows nothing next that the model's vocabulary can spell"


class GrammarMatcher:
    """Each call is given the whole output so far, and the matcher rolls back if that has changed.

    So one matcher serves an output and its draft tokens.
    """

    def __init__(
        self,
        start: "LLMatcher",
        vocab_size: int,
        stop_ids: Collection[int],
        skipped: int,
        subject: str,
    ) -> None:
        """The first `skipped` tokens of the output are forced, and have no text.

        `subject` is what an error calls the grammar, such as "regex".
        """
        self._start, self._size, self._skipped = start, vocab_size, skipped
        self._stop_ids, self._subject = list(stop_ids), subject
        self._matcher: LLMatcher | None = None
        self._read: list[int] = []
        self.failure: str | None = None
        """Why every token was banned, if it was."""

    def banned(self, generated: list[int]) -> NDArray[np.bool_]:
        """Whether each token is banned. Stop ids are banned until the text so far is valid."""
        if (matcher := self._after(generated)) is None:  # a wrong draft, so this row is not used
            return np.zeros(self._size, np.bool_)
        banned = self._off_grammar(matcher)
        banned[self._stop_ids] = not matcher.is_accepting()
        if banned.all():
            error = first_line(ValueError(matcher.get_error()))
            is_costly = matcher.is_error() and "NoExtension" not in error
            cause = f"is too complex ({error})" if is_costly else UNSPELLABLE
            self.failure = f"the {self._subject} {cause}"
        return banned

    def is_complete(self, generated: list[int]) -> bool:
        """Whether the text is valid and nothing can follow it."""
        matcher = self._after(generated)
        if matcher is None or not matcher.is_accepting():
            return False
        return matcher.is_stopped() or bool(self._off_grammar(matcher).all())

    def _off_grammar(self, matcher: "LLMatcher") -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~bits, count=self._size, bitorder="little").view(np.bool_)

    def _after(self, generated: list[int]) -> "LLMatcher | None":
        """None if the grammar does not allow these tokens."""
        # Made late, since n may be large. A draft token may have left it in error.
        if self._matcher is None or self._matcher.is_error():
            self._matcher, self._read = self._start.deep_copy(), []
        matcher, read, wanted = self._matcher, self._read, generated[self._skipped :]
        shared = min(len(read), len(wanted))
        while read[:shared] != wanted[:shared]:
            shared -= 1
        if shared < len(read):
            matcher.rollback(len(read) - shared)
        if shared < len(wanted):
            shared += matcher.try_consume_tokens(wanted[shared:])
        self._read = wanted[:shared]
        return matcher if shared == len(wanted) or matcher.is_error() else None
