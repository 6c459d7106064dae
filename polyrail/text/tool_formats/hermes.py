"""Hermes and Qwen write each call as a JSON object between `<tool_call>` tags."""

from collections.abc import Collection

from polyrail.text.markers import find_unquoted
from polyrail.text.tool_formats.base import ParsedCall, ToolFormat

START, END = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    opening, closing = START + '\n{"name": "NAME", "arguments": ', "}\n" + END
    between = "\n"
    markers, marker_is_text, marker_is_optional = (START, END), True, False

    def may_be_call(self, text: str, names: Collection[str]) -> bool:
        return text.lstrip()[:1] in ("", "{")

    def find_end(self, text: str) -> int | None:
        start = find_unquoted(text, END)
        return None if start is None else start + len(END)

    def parse(self, text: str, names: Collection[str]) -> list[ParsedCall]:
        return super().parse(text.removesuffix(END), names)
