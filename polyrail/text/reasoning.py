"""Separates the `<think>` block that may start a reply from the answer after it."""

from polyrail.text.markers import split_at

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser:
    """Drops the whitespace next to the tags. A block that never closes is all reasoning."""

    def __init__(self, is_open: bool) -> None:
        """`is_open` says that the prompt already ends with `<think>`."""
        self._stage = self._before
        self._is_open = is_open
        self._held = ""
        self._trims = False

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """Return the new reasoning text and the new answer text."""
        text, self._held = self._held + text, ""
        return self._stage(text, final)

    def _before(self, text: str, final: bool) -> tuple[str, str]:
        start = text.lstrip()
        if start.startswith(THINK) or (self._is_open and (final or not THINK.startswith(start))):
            self._stage, self._trims = self._inside, True
            return self._stage(start.removeprefix(THINK), final)
        if THINK.startswith(start) and not final:
            self._held = text
            return "", ""
        self._stage = self._after
        return "", text

    def _inside(self, text: str, final: bool) -> tuple[str, str]:
        before, closed, after = split_at(self._trimmed(text), END_THINK, final)
        reasoning = before.rstrip()
        if closed:
            self._stage, self._trims = self._after, True
            return reasoning, self._trimmed(after)
        self._held = before[len(reasoning) :] + after
        return reasoning, ""

    def _after(self, text: str, final: bool) -> tuple[str, str]:
        return "", self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text
