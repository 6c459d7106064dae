"""Prompts and conversations to token ids, and ids back to text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from polyrail.checks import Checks
from polyrail.errors import ModelError, RequestError
from polyrail.text.chat import Chat
from polyrail.text.detokenizer import Detokenizer, TokenCache
from polyrail.text.loaders.auto import load_spec
from polyrail.text.messages import Conversation, Message, check_characters, plain_messages
from polyrail.text.spec import Encoded, TokenizerSpec
from polyrail.text.templates import check_options
from polyrail.text.tool_formats import FORMATS
from polyrail.text.truncation import Side, truncate_chat, truncate_ids

SIDES = get_args(Side)

check = Checks(RequestError)


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Get one from `engine.tokenizer` or `load`."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec, self.token_cache = spec, TokenCache(spec)
        """These two are for the engine's own use, and may change in any release."""
        self.eos_token_id = spec.eos_token_id
        stop_ids = spec.eos_token_id, *spec.end_of_turn_ids
        self.stop_token_ids = frozenset(token for token in stop_ids if token is not None)
        """The EOS token, and any other token that ends the assistant's turn."""
        self.has_chat_template = spec.chat_format is not None
        self.tool_format = spec.tool_support.format
        """The name of the format in which the model writes tool calls."""
        self.thinks = spec.thinks
        """Whether the chat template uses `<think>` blocks."""
        self.closes_prompts = bool(spec.suffix_ids)
        """Whether special tokens end a plain prompt, so that the output does not continue it."""

    @classmethod
    def load(cls, folder: str | Path) -> "Tokenizer | None":
        """Load the tokenizer in a local folder. Returns None if it has no tokenizer files."""
        if not Path(folder).is_dir():
            raise ModelError(f"{folder} is not a folder. Give the path of a local checkpoint.")
        spec = load_spec(Path(folder))
        return None if spec is None else cls(spec)

    def encode(
        self,
        text: str,
        limit: int | None = None,
        truncate: Side | None = None,
        language: str | None = None,
    ) -> Encoded:
        """Encode a plain prompt, with the special tokens that the model expects, such as BOS.

        A prompt longer than `limit` ids loses text from the side that `truncate` names. Without
        `truncate` it is returned whole. `language` overrides a translation model's source language.
        """
        check.choice("truncate", truncate, SIDES)
        special = self.spec if language is None else self.spec.language(language)
        prefix, ids, suffix = special.prefix_ids, self.encode_plain(text), special.suffix_ids
        num_special = len(prefix) + len(suffix)
        if truncate is None or limit is None or len(ids) + num_special <= limit:
            return Encoded([*prefix, *ids, *suffix])
        kept = truncate_ids(ids, num_special, limit, truncate, self.token_cache)
        return Encoded([*prefix, *kept, *suffix], truncated=True)

    def encode_plain(self, text: str) -> list[int]:
        """Encode text without adding special tokens, like `add_special_tokens=False`."""
        check_characters(text)
        return self.spec.vocabulary.encode(text)

    def encode_chat(
        self,
        conversation: Conversation,
        limit: int | None = None,
        truncate: Side | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """Apply the chat template to a list of messages or a `Chat`, and encode the result.

        If the last message is the assistant's, the prompt continues it instead of starting a new
        turn. `limit` and `truncate` work as in `encode`, but drop the oldest messages first.
        """
        check.choice("truncate", truncate, SIDES)
        chat = conversation if isinstance(conversation, Chat) else Chat(conversation)
        messages = plain_messages(chat.messages)
        options = template_kwargs or chat.template_kwargs or {}
        check_options(options)
        if (chat_format := self.spec.chat_format) is None:
            raise RequestError(
                "This model has no chat template. Give it a plain prompt, use an "
                "instruction-tuned model, or put a chat_template.jinja beside it."
            )
        support, tool_format = self.spec.tool_support, FORMATS[chat.tool_format or self.tool_format]
        tools = chat.tools if chat.functions else None
        if tools and support.takes_tools:
            options = {**options, "tools": tools}

        def encode(messages: list[Message]) -> Encoded:
            if not support.takes_calls:
                messages = tool_format.with_calls_as_text(messages)
            if tools and not support.takes_tools:
                messages = tool_format.with_tools(messages, [tool["function"] for tool in tools])
            return chat_format(messages, options)

        whole = encode(messages)
        if truncate is None or limit is None or len(whole.ids) <= limit:
            return whole
        return replace(truncate_chat(messages, encode, limit, truncate), truncated=True)

    def decode(self, ids: Sequence[int], context: Sequence[int] = ()) -> str:
        """Return the text that `ids` add after `context`. Special and unknown ids add none."""
        detokenizer = Detokenizer(self.token_cache, context)
        return "".join(map(detokenizer.push, ids)) + detokenizer.finish()

    def token_bytes(self, token: int) -> bytes | None:
        """Return a token's bytes in the middle of a text, or None for a special or unknown id."""
        return self.token_cache.token_bytes(token, False)
