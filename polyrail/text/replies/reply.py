"""A parsed reply, and how it is put together from the parser's events."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from polyrail.text.replies.events import Arguments, CallEnd, CallStart, Event, Text, Thought


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class ToolCall:
    index: int
    """The position of this call among the reply's calls."""
    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = field(default_factory=new_call_id, compare=False)

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Reply:
    """A whole reply, or the part of one that a `ReplyParser.push` call completed."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class ReplyBuilder:
    """Holds a call back until it is complete."""

    def __init__(self) -> None:
        self._name, self._arguments, self._num_calls = "", list[str](), 0

    def add(self, events: Iterable[Event]) -> Reply:
        content, reasoning, calls = [], [], []
        for event in events:
            match event:
                case Thought(text):
                    reasoning.append(text)
                case Text(text):
                    content.append(text)
                case CallStart(name):
                    self._name, self._arguments = name, []
                case Arguments(text):
                    self._arguments.append(text)
                case CallEnd(is_complete=True):
                    calls.append(ToolCall(self._num_calls, self._name, "".join(self._arguments)))
                    self._num_calls += 1
        return Reply("".join(content), "".join(reasoning), calls)
