"""One output's text as it grows, ended by stop strings."""

from collections.abc import Sequence

from polyrail.core.text.spelling import Detokenizer
from polyrail.core.text.tokenizer import Tokenizer


class TextStream:
    """Gives out text as soon as no later token can change it or make it part of a stop string."""

    __slots__ = ("_detokenizer", "_held", "_pieces", "_stop", "stopped")

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer.speller, prompt_ids)
        self._stop = stop
        self._held = ""
        self._pieces: list[str] = []
        self.stopped = False
        """A stop string matched. It and all that follows it are left out."""

    @property
    def text(self) -> str:
        """All the pieces returned so far."""
        return "".join(self._pieces)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show.

        Without `may_stop`, a stop string that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        text = self._held + self._detokenizer.push(token)
        if not self._stop:
            return self._show(text)
        if may_stop and (start := self._earliest_new_match(text)) is not None:
            self.stopped = True
            return self._show(text[:start])
        safe = min(_start_of_partial_match(text, stop) for stop in self._stop)
        self._held = text[safe:]
        return self._show(text[:safe])

    def finish(self) -> str:
        """Returns whatever was held back."""
        if self.stopped:
            return ""
        held, self._held = self._held, ""
        return self._show(held + self._detokenizer.finish())

    def _earliest_new_match(self, text: str) -> int | None:
        # A match that lies wholly in the held text has been passed over already.
        starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stop]
        return min((start for start in starts if start >= 0), default=None)

    def _show(self, piece: str) -> str:
        self._pieces.append(piece)
        return piece


def _start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
