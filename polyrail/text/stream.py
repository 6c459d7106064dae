"""One output's text as it grows, ended by stop strings."""

from collections.abc import Sequence
from copy import copy

from polyrail.text.spelling import Detokenizer
from polyrail.text.tokenizer import Tokenizer


class TextStream:
    """Gives out text as soon as no later token can change it or make it part of a stop string."""

    __slots__ = ("_detokenizer", "_header", "_held", "_opening", "_stop", "stopped")

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer.speller, prompt_ids)
        header = tokenizer.reply_header
        self._header = header if header and prompt_ids and prompt_ids[-1] == header.after else None
        self._opening = ""
        self._stop = stop
        self._held = ""
        self.stopped = False
        """A stop string matched. It and all that follows it are left out."""

    def fork(self) -> "TextStream":
        """A copy that goes its own way from here."""
        twin = copy(self)
        twin._detokenizer = self._detokenizer.fork()
        return twin

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show.

        Without `may_stop`, a stop string that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        return self._release(self._past_header(self._detokenizer.push(token)), may_stop)

    def finish(self) -> str:
        """Returns whatever was held back."""
        if self.stopped:
            return ""
        shown = self._release(self._past_header("", final=True), may_stop=True)
        held, self._held = self._held, ""
        return shown if self.stopped else shown + held + self._detokenizer.finish()

    def _past_header(self, text: str, final: bool = False) -> str:
        if self._header is None:
            return text
        self._opening += text
        if not final and self._header.undecided.fullmatch(self._opening):
            return ""
        header, self._header = self._header, None
        return header.pattern.sub("", self._opening, count=1)

    def _release(self, new: str, may_stop: bool) -> str:
        if not self._stop:
            return new
        text = self._held + new
        if may_stop and (start := self._earliest_new_match(text)) is not None:
            self.stopped = True
            return text[:start]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stop)
        self._held = text[safe:]
        return text[:safe]

    def _earliest_new_match(self, text: str) -> int | None:
        # A match that lies wholly in the held text has been passed over already.
        starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stop]
        return min((start for start in starts if start >= 0), default=None)


def _start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
