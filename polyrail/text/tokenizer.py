"""Prompts and conversations to token ids, and ids back to text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from polyrail.errors import RequestError, suggest
from polyrail.text.calls import CALL_FORMATS, END_THINK, THINK
from polyrail.text.chat import Chat
from polyrail.text.loaders import load_scheme
from polyrail.text.messages import Conversation, Message, check_characters, plain_messages
from polyrail.text.scheme import Encoded, Language, TokenizerScheme
from polyrail.text.spelling import Detokenizer, Speller
from polyrail.text.templates import check_options
from polyrail.text.truncation import Side, cut_chat, cut_text
from polyrail.text.vocabularies.shown import WithShownTokens, hidden_among


class Tokenizer:
    """A checkpoint's tokenizer and chat format.

    A prompt is cut to `limit` ids only when `truncate` names a side. Otherwise it comes back
    whole, for the caller to refuse.
    """

    def __init__(self, scheme: TokenizerScheme) -> None:
        self._scheme = scheme
        self._variants: dict[object, Tokenizer] = {}
        self.tool_format = scheme.tool_use.format
        self.thinks = scheme.thinks
        """Whether the chat template knows think blocks."""
        self.eos_token_id = scheme.eos
        self.stop_token_ids = frozenset(
            token for token in (scheme.eos, *scheme.turn_ends) if token is not None
        )
        """The EOS, and whatever else ends the assistant's turn."""
        self.has_chat_template = scheme.chat is not None
        self.closes_prompts = bool(scheme.after)
        """Whether special tokens end a plain prompt, so that an output is a text of its own."""
        self.reply_header = scheme.reply_header
        self.speller = Speller(scheme.vocabulary, scheme.joins_words)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer | None":
        """None when the folder has no tokenizer files."""
        scheme = load_scheme(folder)
        return None if scheme is None else cls(scheme)

    def encode(
        self,
        text: str,
        limit: int | None = None,
        truncate: Side | None = None,
        language: str | None = None,
    ) -> Encoded:
        """`language` is the text's, where that is not the checkpoint's own source language."""
        frame = self._scheme if language is None else self._language(language)
        before, after = frame.before, frame.after
        ids = self.encode_plain(text)
        framing = len(before) + len(after)
        if truncate is None or limit is None or len(ids) + framing <= limit:
            return Encoded([*before, *ids, *after])
        kept = cut_text(ids, framing, limit, truncate, self.speller)
        return Encoded([*before, *kept, *after], truncated=True)

    def encode_plain(self, text: str) -> list[int]:
        """With no special tokens around it."""
        check_characters(text)
        return self._scheme.vocabulary.encode(text)

    def encode_after(self, context: Sequence[int], text: str) -> list[int]:
        """Tokens that read as `text` after `context`, where `encode_plain` may add a space."""
        inside = self.encode_plain("\n" + text)[len(self.encode_plain("\n")) :]
        candidates = [self.encode_plain(text), inside]
        return next((ids for ids in candidates if self.decode(ids, context) == text), candidates[0])

    def encode_chat(
        self,
        conversation: Conversation,
        limit: int | None = None,
        truncate: Side | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """A final assistant message is left open, to be continued."""
        chat = conversation if isinstance(conversation, Chat) else Chat(conversation)
        messages = plain_messages(chat.messages)
        options = template_kwargs or chat.template_kwargs or {}
        check_options(options)
        if (chat_format := self._scheme.chat) is None:
            raise RequestError(
                "This model has no chat template. Give it a plain prompt, use an "
                "instruction-tuned model, or put a chat_template.jinja beside it."
            )
        use, calls = self._scheme.tool_use, CALL_FORMATS[chat.tool_format or self.tool_format]
        tools = chat.tools if chat.functions else None
        if tools and use.takes_tools:
            options = {**options, "tools": tools}

        def encode(messages: list[Message]) -> Encoded:
            if not use.takes_calls:
                messages = calls.with_calls_as_text(messages)
            if tools and not use.takes_tools:
                messages = calls.with_tools(messages, [tool["function"] for tool in tools])
            return chat_format.encode(messages, options)

        whole = encode(messages)
        if truncate is None or limit is None or len(whole.ids) <= limit:
            return whole
        return replace(cut_chat(messages, encode, limit, truncate), truncated=True)

    def decode(self, ids: Sequence[int], context: Sequence[int] = ()) -> str:
        """Special tokens, and ids beyond the vocabulary, give no text."""
        detokenizer = Detokenizer(self.speller, context)
        return "".join(map(detokenizer.push, ids)) + detokenizer.finish()

    def for_reply(self, chat: Chat | None, literal: bool = False) -> "Tokenizer":
        """One whose text keeps all that tells the reply's thoughts and calls from its content.

        `literal` text is its tokens' bytes and no more, as a grammar reads them.
        """
        scheme, markers = self._scheme, list[str]()
        header, joins_words = scheme.reply_header, scheme.joins_words and not literal
        if chat and chat.reasoning:
            markers += THINK, END_THINK
        if chat and chat.functions:
            markers += CALL_FORMATS[chat.tool_format or self.tool_format].markers
            header = None  # It would name the function.
        shown = hidden_among(scheme.vocabulary, markers)
        if not shown and (header, joins_words) == (scheme.reply_header, scheme.joins_words):
            return self
        if (key := (*shown, header, joins_words)) not in self._variants:
            vocabulary = WithShownTokens(scheme.vocabulary, shown)
            self._variants[key] = Tokenizer(
                replace(scheme, vocabulary=vocabulary, reply_header=header, joins_words=joins_words)
            )
        return self._variants[key]

    def is_thinking(self, prompt: Sequence[int]) -> bool | None:
        """True if the prompt ends by opening a think block, and false if by closing one."""
        ending = self.decode(prompt[-2 * len(END_THINK) :]).rstrip()
        return ending.endswith(THINK) if ending.endswith((THINK, END_THINK)) else None

    def language_id(self, code: str) -> int:
        """The token with which a decoder opens a text in that language."""
        return self._language(code).token

    def _language(self, code: str) -> Language:
        if not (languages := self._scheme.languages):
            raise RequestError(
                f"This model has no language codes, so it cannot be given {code!r}. "
                "Leave the language out, or use a model such as mBART-50."
            )
        if code not in languages:
            # "de" and "de-DE" are nearer to "de_DE" than their spelling shows.
            alike = [known for known in languages if known[:2] == code[:2].lower()]
            hint = f"Did you mean {alike[0]!r}?" if alike else suggest(code, languages)
            raise RequestError(f"This model has no language {code!r}. {hint}")
        return languages[code]
