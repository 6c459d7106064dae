"""The text of one output as it is generated, up to the first stop string."""

from collections.abc import Sequence
from copy import copy

from polyrail.text.detokenizer import Detokenizer
from polyrail.text.stop_strings import StopState, initial_state
from polyrail.text.tokenizer import Tokenizer


class TextStream:
    """Returns text as soon as no later token can change it or make it part of a stop string."""

    __slots__ = ("_detokenizer", "_header", "_header_text", "_no_match", "_stop", "stop_string")

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer.token_cache, prompt_ids)
        header = tokenizer.spec.reply_header
        has_header = header and prompt_ids and prompt_ids[-1] == header.after_token
        self._header, self._header_text = header if has_header else None, ""
        self._stop = self._no_match = initial_state(tuple(stop)) if stop else None
        """The partial match of a stop string, which is also the text that is being held back."""
        self.stop_string: str | None = None
        """The one that has matched. It and all the text after it are left out."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def fork(self) -> "TextStream":
        """Return an independent copy, for a beam that continues with other tokens."""
        forked = copy(self)
        forked._detokenizer = self._detokenizer.fork()
        return forked

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is now final.

        If `may_stop` is false, a stop string that this token completes is ordinary text.
        """
        if self.stop_string:
            return ""
        text = self._detokenizer.push(token)
        if self._header is not None:
            text = self._strip_header(text)
        return text if self._stop is None else self._check_stop(self._stop, text, may_stop)

    def finish(self) -> str:
        """End the output, and return the text that was held back."""
        if self.stopped:
            return ""
        text = self._strip_header("", final=True)
        if self._stop is not None:
            text = self._check_stop(self._stop, text, may_stop=True)
            if self.stopped:
                return text
            text, self._stop = text + self._stop.string[: self._stop.depth], self._no_match
        return text + self._detokenizer.finish()

    def _strip_header(self, text: str, final: bool = False) -> str:
        if self._header is None:
            return text
        self._header_text += text
        if not final and self._header.undecided.fullmatch(self._header_text):
            return ""
        header, self._header = self._header, None
        return header.pattern.sub("", self._header_text, count=1)

    def _check_stop(self, held: StopState, text: str, may_stop: bool) -> str:
        """Return the held text and `text`, up to the earliest match or a new partial match."""
        state, end, matches = held, held.depth, []
        for character in text:
            state, end = state.advance(character), end + 1
            if state.match_length and may_stop:
                matches.append((end - state.match_length, end))
        self._stop, length = state.partial, end - state.partial.depth
        if matches:
            length, end = min(matches)
            self.stop_string = (held.string[: held.depth] + text)[length:end]
        if length <= held.depth:
            return held.string[:length]
        return held.string[: held.depth] + text[: length - held.depth]
