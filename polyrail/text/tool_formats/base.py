"""What a tool-call format defines, with defaults for the formats whose calls are JSON objects."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from polyrail.errors import RequestError, first_line
from polyrail.text.messages import Message, check_characters
from polyrail.text.tool_formats.arguments import dump_arguments, from_json, json_values

Function = Mapping[str, Any]
Call = tuple[str, Mapping[str, Any]]
ParsedCall = tuple[str, str]
"""A function's name, and its arguments as JSON text."""


class ToolFormat(ABC):
    """A call is written as `opening` with the function's name for NAME, JSON, and `closing`."""

    opening: ClassVar[str]
    closing: ClassVar[str]
    between: ClassVar[str | None]
    """The separator between two calls, or None if a turn can hold only one."""
    markers: ClassVar[tuple[str, ...]]
    """Strings that must be decoded even if they are special tokens. The first announces a call."""
    marker_is_text: ClassVar[bool] = False
    """Whether the first marker stays in the content when no call follows it."""
    marker_is_optional: ClassVar[bool] = True
    """Whether a call at the very start of a reply may come without that marker."""
    has_header: ClassVar[bool] = False
    """Whether a reply without calls starts with an empty line."""

    def open(self, name: str) -> str:
        return self.opening.replace("NAME", name)

    def with_tools(self, messages: list[Message], functions: Sequence[Function]) -> list[Message]:
        """Describe the tools in the first message, since some templates refuse a system message."""
        first, *others = messages
        tools = (
            "These functions are available:\n"
            + "".join(f"{to_json(function)}\n" for function in functions)
            + f"\nTo call one, reply in this form:\n{self.opening}ARGUMENTS{self.closing}"
        )
        texts = [tools, first["content"]] if first["role"] == "user" else [first["content"], tools]
        return [first | {"content": "\n\n".join(filter(None, texts))}, *others]

    def with_calls_as_text(self, messages: list[Message]) -> list[Message]:
        """Rewrite earlier calls and their results as ordinary messages."""
        if messages[-1].get("tool_calls"):
            raise RequestError("The last message calls tools. Add a tool message with each result.")
        written: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                written += self._write_results([message["content"] for message in run])
                continue
            for message in run:
                calls = _calls_of(message)
                written += self._write_calls(message["content"], calls) if calls else [message]
        return written

    def _write_calls(self, text: str, calls: list[Call]) -> list[Message]:
        lines = [self.open(name) + to_json(arguments) + self.closing for name, arguments in calls]
        return [{"role": "assistant", "content": "\n".join(filter(None, [text, *lines]))}]

    def _write_results(self, texts: list[str]) -> list[Message]:
        """All results go in one message, because many templates require roles to alternate."""
        tagged = [f"<tool_response>\n{text}\n</tool_response>" for text in texts]
        return [{"role": "user", "content": "\n".join(tagged)}]

    @abstractmethod
    def may_be_call(self, text: str, names: Collection[str]) -> bool:
        """Whether the text after the marker is, or could still become, a call to one of `names`."""

    def find_end(self, text: str) -> int | None:
        """Return where the call ends, or None if it has not ended or runs to the reply's end."""
        return None

    def parse(self, text: str, names: Collection[str]) -> list[ParsedCall]:
        """Return the calls in `text`, or none unless all of it is valid calls to `names`."""
        calls = []
        for value in json_values(text):
            if not isinstance(value, dict):
                return []
            name, given = value.get("name"), value.get("arguments", value.get("parameters", {}))
            arguments = dump_arguments(from_json(given) if isinstance(given, str) else given)
            if not (isinstance(name, str) and name in names and arguments):
                return []
            calls.append((name, arguments))
        return calls


def to_json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"Tools and their arguments must be JSON ({first_line(error)})."
        ) from None


def _calls_of(message: Message) -> list[Call]:
    calls: list[Call] = []
    for call in message.get("tool_calls", ()):
        match call:
            case {"function": {"name": str(name), "arguments": dict(arguments)}}:
                check_characters(name)
                calls.append((name, arguments))
            case _:
                raise RequestError(
                    'Each of tool_calls must look like {"function": {"name": "weather", '
                    f'"arguments": "{{}}"}}}}, not {call!r:.60}.'
                )
    return calls
