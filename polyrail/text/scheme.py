"""What a family of tokenizers supplies: a vocabulary, and how prompts and replies are laid out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from polyrail.text.messages import Message
from polyrail.text.vocabularies.base import Vocabulary


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    truncated: bool = False
    annotations: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """What is known of each token beyond its id, such as its speaker."""


class ChatFormat(Protocol):
    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> Encoded:
        """The prompt after which the assistant speaks, or goes on with a final message."""


class ReplyHeader(NamedTuple):
    """What the model writes before its answer, when the prompt ends with the token `after`."""

    after: int
    pattern: re.Pattern[str]
    """Matches the header at the start of a reply, and the empty string if there is none."""
    undecided: re.Pattern[str]
    """Matches the whole reply for as long as more text could change the header."""


class ToolUse(NamedTuple):
    format: str = "hermes"
    takes_tools: bool = True
    """Whether the chat format is given the tools. If not, they are written into a message."""
    takes_calls: bool = True
    """The same for earlier calls and their results."""


class Language(NamedTuple):
    token: int
    before: Sequence[int]
    after: Sequence[int]
    """The ids that go around a source in this language."""


@dataclass(frozen=True)
class TokenizerScheme:
    vocabulary: Vocabulary
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    """The ids that go around a plain prompt."""
    languages: Mapping[str, Language] = field(default_factory=dict)
    """By their codes, for a model that translates."""
    eos: int | None = None
    turn_ends: Sequence[int] = ()
    """Other ids that end the assistant's turn."""
    chat: ChatFormat | None = None
    tool_use: ToolUse = field(default_factory=ToolUse)
    thinks: bool = False
    """Whether a reply may open with a think block."""
    joins_words: bool = False
    """Whether the tokens spell a space before every word and sign, which text should not show."""
    reply_header: ReplyHeader | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """The text of `bos_token`, `eos_token` and their like, for chat templates."""
    reads_stored_template: bool = True
    """Whether a template in `tokenizer_config.json` overrules `chat`, as a template file does."""
