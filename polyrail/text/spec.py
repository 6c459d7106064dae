"""What a loader returns: a vocabulary, and the format of the model's prompts and replies."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from polyrail.errors import RequestError, suggest
from polyrail.models.images import ImageSpan
from polyrail.text.chat import Chat
from polyrail.text.image_reader import ImageReader, PromptImage
from polyrail.text.messages import Message
from polyrail.text.replies.format import ReplyFormat
from polyrail.text.replies.written import WRITTEN_FORMATS, with_calls_of

REPLACEMENT = "\ufffd"


class AddedToken(NamedTuple):
    id: int
    is_special: bool
    pattern: str | None = None
    """A regex, for a token that is recognised only in some contexts."""


EncodePieces = Callable[[Sequence[str | int]], list[int]]
"""Encodes texts with control tokens between them. A text never yields a control token."""


class Vocabulary(Protocol):
    byte_level: bool
    """Whether any token may hold part of a character, and not only byte-fallback tokens."""

    def encode(self, text: str) -> list[int]:
        """Special tokens written in the text become their ids, but none are added around it."""

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        """Returns None for a special or unknown id. A text's first token may lose its space."""


class WholeVocabulary(Vocabulary, Protocol):
    """A vocabulary with the tokens that are matched in a text before the rest is tokenised."""

    added_tokens: Mapping[str, AddedToken]

    def pieces_encoder(self, control_ids: Collection[int]) -> EncodePieces: ...


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    truncated: bool = False
    annotations: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Extra model inputs with one value for each token, such as PLATO's speaker roles."""
    images: Sequence[ImageSpan] = ()


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a prompt is made of, besides its messages."""

    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    """The user's variables for the chat template."""
    starts_turn: bool
    continues: bool
    """Whether the last message is left open, for the model to go on with."""
    reasoning_effort: str | None
    reply_format: ReplyFormat
    images: Sequence[PromptImage] = ()
    """By the numbers of their markers in the messages."""
    image_reader: ImageReader | None = None


ChatFormat = Callable[[list[Message], ChatOptions], Encoded]


class ReplyHeader(NamedTuple):
    """Text that the model writes before its answer, if the prompt ends with `after_token`."""

    after_token: int
    pattern: re.Pattern[str]
    """Matches the header at the start of a reply, and the empty string if there is none."""
    undecided: re.Pattern[str]
    """Matches the whole reply for as long as more text could change the header."""


class Language(NamedTuple):
    """A language code's id, and the special tokens around a source text in that language."""

    token: int
    prefix_ids: Sequence[int]
    suffix_ids: Sequence[int]


class PairLayout(NamedTuple):
    """The special tokens around two texts that a cross-encoder reads together."""

    ids: Sequence[int | None]
    """None stands for a text."""
    token_types: Sequence[int]
    """One for each entry of `ids`."""


@dataclass(frozen=True)
class TokenizerSpec:
    vocabulary: WholeVocabulary
    prefix_ids: Sequence[int] = ()
    suffix_ids: Sequence[int] = ()
    """The special tokens that are added before and after a plain prompt."""
    pair_layout: Callable[[], PairLayout] | None = None
    languages: Mapping[str, Language] = field(default_factory=dict)
    """A translation model's languages, by their codes."""
    eos_token_id: int | None = None
    end_of_turn_ids: Sequence[int] = ()
    """The ids other than EOS that end the assistant's turn."""
    chat_format: ChatFormat | None = None
    reply_format: ReplyFormat = WRITTEN_FORMATS["hermes"]
    tool_format: str | None = "hermes"
    """The name of the written format that `reply_format` has, or None if its calls were learnt."""
    thinks: bool = False
    """Whether a reply may start with a thought."""
    joins_words: bool = False
    """Whether every word decodes with a space before it, which `WordJoiner` may have to remove."""
    visible_tokens: Mapping[int, bytes] = field(default_factory=dict)
    """Special tokens that are decoded as text, so that the reply parser can find them."""
    reply_header: ReplyHeader | None = None
    special_tokens_map: Mapping[str, str] = field(default_factory=dict)
    """The text of `bos_token`, `eos_token` and so on, for chat templates."""
    reads_stored_template: bool = True
    """Whether a template in `tokenizer_config.json` overrides `chat_format`, as a file does."""

    @property
    def stop_ids(self) -> frozenset[int]:
        ids = self.eos_token_id, *self.end_of_turn_ids
        return frozenset(token for token in ids if token is not None)

    def format_for(self, chat: Chat) -> ReplyFormat:
        if chat.tool_format in (None, self.tool_format):
            return self.reply_format
        return with_calls_of(self.reply_format, str(chat.tool_format))

    def markers_in(self, patterns: Iterable[str]) -> dict[int, bytes]:
        """Return the special tokens that these patterns hold, as `visible_tokens` lists them."""
        text, stop_ids = "\n".join(patterns), self.stop_ids
        return {
            token.id: marker.encode()
            for marker, token in self.vocabulary.added_tokens.items()
            if token.is_special
            and token.id not in stop_ids
            and marker in text
            and not token.pattern
        }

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
