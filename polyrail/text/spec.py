"""What a loader returns: a vocabulary, and the format of the model's prompts and replies."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from polyrail.errors import RequestError, suggest
from polyrail.text.messages import Message

REPLACEMENT = "\ufffd"


class Vocabulary(Protocol):
    byte_level: bool
    """Whether any token may hold part of a character, and not only byte-fallback tokens."""

    def encode(self, text: str) -> list[int]:
        """Special tokens written in the text become their ids, but none are added around it."""

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        """Returns None for a special or unknown id. A text's first token may lose its space."""


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    truncated: bool = False
    annotations: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Extra model inputs with one value for each token, such as PLATO's speaker roles."""


ChatOptions = Mapping[str, Any]
"""The tools, and the user's variables for the chat template."""
ChatFormat = Callable[[list[Message], ChatOptions], Encoded]
"""Returns a prompt that starts an assistant turn, or continues a final assistant message."""


class ReplyHeader(NamedTuple):
    """Text that the model writes before its answer, if the prompt ends with `after_token`."""

    after_token: int
    pattern: re.Pattern[str]
    """Matches the header at the start of a reply, and the empty string if there is none."""
    undecided: re.Pattern[str]
    """Matches the whole reply for as long as more text could change the header."""


class ToolSupport(NamedTuple):
    format: str = "hermes"
    takes_tools: bool = True
    """Whether the chat format renders tool definitions. If not, they are added to a message."""
    takes_calls: bool = True
    """Whether it renders earlier calls and their results. If not, they become message text."""


class Language(NamedTuple):
    """A language code's id, and the special tokens around a source text in that language."""

    token: int
    prefix_ids: Sequence[int]
    suffix_ids: Sequence[int]


@dataclass(frozen=True)
class TokenizerSpec:
    vocabulary: Vocabulary
    prefix_ids: Sequence[int] = ()
    suffix_ids: Sequence[int] = ()
    """The special tokens that are added before and after a plain prompt."""
    languages: Mapping[str, Language] = field(default_factory=dict)
    """A translation model's languages, by their codes."""
    eos_token_id: int | None = None
    end_of_turn_ids: Sequence[int] = ()
    """The ids other than EOS that end the assistant's turn."""
    chat_format: ChatFormat | None = None
    tool_support: ToolSupport = field(default_factory=ToolSupport)
    thinks: bool = False
    """Whether a reply may start with a `<think>` block."""
    joins_words: bool = False
    """Whether every word decodes with a space before it, which `WordJoiner` may have to remove."""
    visible_tokens: Mapping[int, bytes] = field(default_factory=dict)
    """Special tokens that are decoded as text, so that the reply parser can find them."""
    reply_header: ReplyHeader | None = None
    special_tokens_map: Mapping[str, str] = field(default_factory=dict)
    """The text of `bos_token`, `eos_token` and so on, for chat templates."""
    reads_stored_template: bool = True
    """Whether a template in `tokenizer_config.json` overrides `chat_format`, as a file does."""

    def language(self, code: str) -> Language:
        if not self.languages:
            raise RequestError(
                f"This model has no language codes, so it cannot be given {code!r}. "
                "Leave the language out, or use a model such as mBART-50."
            )
        if code not in self.languages:
            # Edit distance alone would not suggest "de_DE" for "de" or "de-DE".
            alike = [known for known in self.languages if known[:2] == code[:2].lower()]
            hint = f"Did you mean {alike[0]!r}?" if alike else suggest(code, self.languages)
            raise RequestError(f"This model has no language {code!r}. {hint}")
        return self.languages[code]
