"""Encodes and decodes the reply that continues a prompt, for the engine and the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from polyrail.text.chat import Chat
from polyrail.text.reasoning import END_THINK, THINK
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.tool_formats import FORMATS

_VARIANTS: WeakKeyDictionary[Tokenizer, dict[object, Tokenizer]] = WeakKeyDictionary()


def encode_after(tokenizer: Tokenizer, context: Sequence[int], text: str) -> list[int]:
    """Return ids that decode to `text` after `context`. `encode_plain` may add a leading space."""
    encode = tokenizer.encode_plain
    options = [encode(text), encode("\n" + text)[len(encode("\n")) :]]
    return next((ids for ids in options if tokenizer.decode(ids, context) == text), options[0])


def is_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool | None:
    """Return True if the prompt ends with `<think>`, False if with `</think>`, or else None."""
    ending = tokenizer.decode(prompt[-2 * len(END_THINK) :]).rstrip()
    return ending.endswith(THINK) if ending.endswith((THINK, END_THINK)) else None


def reply_tokenizer(tokenizer: Tokenizer, chat: Chat | None, literal: bool = False) -> Tokenizer:
    """Return a tokenizer that decodes the special tokens which mark reasoning and tool calls.

    With `literal`, it also keeps the spaces between words, because a grammar matches token bytes.
    """
    spec, markers = tokenizer.spec, list[str]()
    header, joins_words = spec.reply_header, spec.joins_words and not literal
    if chat and chat.reasoning:
        markers += THINK, END_THINK
    if chat and chat.functions:
        markers += FORMATS[chat.tool_format or tokenizer.tool_format].markers
        header = None  # The header holds the function's name, so it must not be stripped.
    visible = {}
    for marker in markers:
        ids = [one for one in tokenizer.encode_plain(marker) if tokenizer.token_bytes(one) != b" "]
        if len(ids) == 1 and tokenizer.token_bytes(ids[0]) is None:  # It is one special token.
            visible[ids[0]] = marker.encode()
    if not visible and (header, joins_words) == (spec.reply_header, spec.joins_words):
        return tokenizer
    variants = _VARIANTS.setdefault(tokenizer, {})
    if (key := (*visible, header, joins_words)) not in variants:
        spec = replace(spec, visible_tokens=visible, reply_header=header, joins_words=joins_words)
        variants[key] = Tokenizer(spec)
    return variants[key]
