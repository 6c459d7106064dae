"""Extracts tool calls from streamed text. Text that turns out not to be a call stays content."""

from collections.abc import Collection

from polyrail.text.markers import split_at
from polyrail.text.tool_formats.base import ParsedCall, ToolFormat


class ToolCallParser:
    """Holds back text that may be a call, until the call is complete or is ruled out."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._format, self._names = tool_format, names
        self._held = ""
        self._in_call = tool_format.marker_is_optional
        self._space = ""
        """The content's trailing whitespace, which is dropped if only calls follow it."""
        self._has_content = self._has_calls = False

    def push(self, text: str, final: bool) -> tuple[str, list[ParsedCall]]:
        tool_format, marker, content, calls = self._format, self._format.markers[0], "", []
        self._held += text
        while True:
            if not self._in_call:
                before, self._in_call, self._held = split_at(self._held, marker, final)
                content += self._as_content(before)
                if not self._in_call:
                    break
            if tool_format.may_be_call(self._held, self._names):
                end = tool_format.find_end(self._held)
                if end is None and not final:
                    break
                if found := tool_format.parse(self._held[:end], self._names):
                    calls += found
                    self._held = "" if end is None else self._held[end:]
                    self._in_call, self._has_calls = False, True
                    continue
            self._in_call = False
            content += self._as_content(marker if tool_format.marker_is_text else "")
        if final and not self._has_calls:
            content += self._space
        return content, calls

    def _as_content(self, text: str) -> str:
        text = self._space + text
        if not self._has_content and (self._has_calls or self._format.has_header):
            text = text.lstrip()
        kept = text.rstrip()
        self._space, self._has_content = text[len(kept) :], self._has_content or bool(kept)
        return kept
