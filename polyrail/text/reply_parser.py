"""Parses a chat reply, whole or as it streams, into content, reasoning and tool calls."""

from collections.abc import Sequence

from polyrail.text.chat import Chat
from polyrail.text.continuation import is_thinking
from polyrail.text.replies.reader import ReplyReader
from polyrail.text.replies.reply import Reply, ReplyBuilder
from polyrail.text.tokenizer import Tokenizer


def reply_reader(tokenizer: Tokenizer, chat: Chat, prompt_ids: Sequence[int]) -> ReplyReader:
    return ReplyReader(
        tokenizer.spec.format_for(chat),
        chat.functions,
        has_thought=chat.reasoning,
        is_thinking=chat.reasoning and bool(is_thinking(tokenizer, prompt_ids)),
        max_calls=chat.max_calls,
    )


class ReplyParser:
    """Parses one reply to `chat`. The result does not depend on how the text is chunked."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, prompt_ids: Sequence[int]) -> None:
        self._reader, self._builder = reply_reader(tokenizer, chat, prompt_ids), ReplyBuilder()

    def push(self, text: str, final: bool = False) -> Reply:
        """Add text, with `final` on the last chunk. A tool call is returned once it is complete."""
        return self._builder.add(self._reader.push(text, final))

    def finish_reason(self, reason: str) -> str:
        """Convert the engine's finish reason to OpenAI's, which is `tool_calls` after a call."""
        return "tool_calls" if self._reader.num_calls and reason == "stop" else reason
