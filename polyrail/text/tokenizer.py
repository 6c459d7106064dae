"""Prompts and conversations to token ids, and ids back to text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from polyrail.checks import Checks
from polyrail.errors import ModelError, RequestError
from polyrail.text.chat import Chat
from polyrail.text.detokenizer import Detokenizer, TokenCache
from polyrail.text.image_reader import ImageReader, NoImages
from polyrail.text.loaders.auto import load_spec
from polyrail.text.messages import (
    Conversation,
    Message,
    check_characters,
    map_strings,
    plain_messages,
)
from polyrail.text.spec import ChatOptions, Encoded, TokenizerSpec
from polyrail.text.templates import check_options
from polyrail.text.truncation import Side, truncate_chat, truncate_ids

SIDES = get_args(Side)

check = Checks(RequestError)


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Get one from `engine.tokenizer` or `load`."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec, self.token_cache = spec, TokenCache(spec)
        """These two are for the engine's own use, and may change in any release."""
        self.eos_token_id = spec.eos_token_id
        self.stop_token_ids = spec.stop_ids
        """The EOS token, and any other token that ends the assistant's turn."""
        self.has_chat_template = spec.chat_format is not None
        self.tool_format = spec.tool_format
        """The name of the format of tool calls, or None if it was learnt from the template."""
        self.thinks = spec.thinks
        """Whether the chat template has markers for a thought."""
        self.closes_prompts = bool(spec.suffix_ids)
        """Whether special tokens end a plain prompt, so that the output does not continue it."""
        self.images: ImageReader | NoImages = NoImages("only an engine's tokenizer can")
        """For the engine's own use, and may change in any release."""

    @classmethod
    def load(
        cls,
        folder: str | Path,
        *,
        chat_template: str | None = None,
        parse_control_tokens: bool = False,
    ) -> "Tokenizer | None":
        """Load the tokenizer in a local folder. Returns None if it has no tokenizer files.

        The other arguments are the engine options of the same names.
        """
        if not Path(folder).is_dir():
            raise ModelError(f"{folder} is not a folder. Give the path of a local checkpoint.")
        spec = load_spec(Path(folder), chat_template, parse_control_tokens)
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
        sources: list[object] = []
        messages = plain_messages(chat.messages, sources)
        self.images.check_count(len(sources))
        reader = self.images if sources and isinstance(self.images, ImageReader) else None
        variables = template_kwargs or chat.template_kwargs or {}
        check_options(variables)
        # A lone surrogate in either would be taken for an image's marker.
        map_strings([chat.tools, dict(variables)], _checked)
        if (chat_format := self.spec.chat_format) is None:
            raise RequestError(
                "This model has no chat template. Give it a plain prompt, use an "
                "instruction-tuned model, or give one as chat_template."
            )
        is_open = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        continues = chat.continue_final_message
        if continues is None:
            continues = is_open and not chat.add_generation_prompt
        options = ChatOptions(
            tools=_offered_tools(chat),
            variables=variables,
            starts_turn=not continues and chat.add_generation_prompt is not False,
            continues=continues,
            reasoning_effort=chat.reasoning_effort,
            reply_format=self.spec.format_for(chat),
            images=reader.read(sources) if reader else (),
            image_reader=reader,
        )

        def encode(messages: list[Message]) -> Encoded:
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


def _checked(text: str) -> str:
    check_characters(text)
    return text


def _offered_tools(chat: Chat) -> list[Mapping[str, Any]]:
    """A reply that is free to choose is shown only the tools that it may call."""
    functions = chat.functions
    return [
        one for one in chat.tools or () if chat.must_call or one["function"]["name"] in functions
    ]
