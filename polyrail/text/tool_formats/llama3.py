"""Llama 3 writes a call as bare JSON that runs to the end of the reply."""

from collections.abc import Collection

from polyrail.text.tool_formats.base import ToolFormat

STARTS = ('{"name"', '{"type"', '{"parameters"', '{"arguments"')
"""Only its first key distinguishes a call from an answer that happens to be JSON."""


class Llama3(ToolFormat):
    opening, closing = '{"name": "NAME", "parameters": ', "}"
    between = None  # Its chat template refuses a message with two calls.
    markers = ("<|python_tag|>",)

    def may_be_call(self, text: str, names: Collection[str]) -> bool:
        start = "".join(text.split(maxsplit=2)[:2])
        return any(start.startswith(one) or one.startswith(start) for one in STARTS)
