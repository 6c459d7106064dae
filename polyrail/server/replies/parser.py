"""One reply's text, sorted into its parts. How the text is cut makes no difference."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from polyrail.server.replies.calls import CallFinder
from polyrail.server.replies.syntax import SYNTAXES
from polyrail.server.replies.thought import ThoughtFinder
from polyrail.text.chat import Chat
from polyrail.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolCall:
    index: int
    """Its place among the reply's calls."""
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Reply:
    """A reply, or the next piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer, chat: Chat, prompt_ids: Sequence[int]) -> None:
        self._thought: ThoughtFinder | None = None
        self._calls: CallFinder | None = None
        self._called = 0
        if chat.reasoning:
            is_open = tokenizer.for_reply(chat).is_thinking(prompt_ids)
            self._thought = ThoughtFinder(bool(is_open))
        if functions := chat.functions:
            syntax = SYNTAXES[chat.tool_format or tokenizer.tool_format]
            self._calls = CallFinder(syntax(functions.keys()))

    def push(self, text: str, final: bool = False) -> Reply:
        """What is now certain. A call comes whole, once it is complete."""
        reasoning, calls = "", []
        if self._thought:
            reasoning, text = self._thought.push(text, final)
        if self._calls:
            text, found = self._calls.push(text, final)
            calls = [ToolCall(index, *call) for index, call in enumerate(found, self._called)]
            self._called += len(calls)
        return Reply(text, reasoning, calls)

    def finish_reason(self, reason: str) -> str:
        """OpenAI's, from the engine's."""
        return "tool_calls" if self._called and reason == "stop" else reason
