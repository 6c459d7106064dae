"""Parses a chat reply, whole or as it streams, into content, reasoning and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from polyrail.text.chat import Chat
from polyrail.text.continuation import is_thinking, reply_tokenizer
from polyrail.text.reasoning import ReasoningParser
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.tool_formats import FORMATS
from polyrail.text.tool_formats.parser import ToolCallParser


@dataclass(frozen=True)
class ToolCall:
    index: int
    """The position of this call among the reply's calls."""
    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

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


class ReplyParser:
    """Parses one reply to `chat`. The result does not depend on how the text is chunked."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, prompt_ids: Sequence[int]) -> None:
        self._reasoning: ReasoningParser | None = None
        self._calls: ToolCallParser | None = None
        self._num_calls = 0
        if chat.reasoning:
            is_open = is_thinking(reply_tokenizer(tokenizer, chat), prompt_ids)
            self._reasoning = ReasoningParser(bool(is_open))
        if functions := chat.functions:
            tool_format = FORMATS[chat.tool_format or tokenizer.tool_format]
            self._calls = ToolCallParser(tool_format, functions.keys())

    def push(self, text: str, final: bool = False) -> Reply:
        """Add text, with `final` on the last chunk. A tool call is returned once it is complete."""
        reasoning, calls = "", []
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, final)
        if self._calls:
            text, found = self._calls.push(text, final)
            calls = [ToolCall(index, *call) for index, call in enumerate(found, self._num_calls)]
            self._num_calls += len(calls)
        return Reply(text, reasoning, calls)

    def finish_reason(self, reason: str) -> str:
        """Convert the engine's finish reason to OpenAI's, which is `tool_calls` after a call."""
        return "tool_calls" if self._num_calls and reason == "stop" else reason
