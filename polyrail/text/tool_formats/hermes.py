"""Hermes and Qwen write each call as a JSON object between `<tool_call>` tags."""

from collections.abc import Collection

from polyrail.text.tool_formats.base import ParsedCall, ToolFormat, text_before

START, END = "<tool_call>", "</tool_call>"
BODY = text_before(END)


class Hermes(ToolFormat):
    opening, closing = START + '\n{"name": "NAME", "arguments": ', "}\n" + END
    between = "\n"
    markers, marker_is_text, marker_is_optional = (START, END), True, False

    def may_be_call(self, text: str, names: Collection[str]) -> bool:
        return text.lstrip()[:1] in ("", "{")

    def find_end(self, text: str) -> int | None:
        body = END in text and BODY.match(text)
        return body.end() + len(END) if body else None

    def parse(self, text: str, names: Collection[str]) -> list[ParsedCall]:
        return super().parse(text.removesuffix(END), names)
