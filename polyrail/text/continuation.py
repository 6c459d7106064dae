"""Encodes and decodes the reply that continues a prompt, for the engine and the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from polyrail.text.chat import Chat
from polyrail.text.detokenizer import Detokenizer
from polyrail.text.tokenizer import Tokenizer

_VARIANTS: WeakKeyDictionary[Tokenizer, dict[object, Tokenizer]] = WeakKeyDictionary()
_ENCODED: WeakKeyDictionary[Tokenizer, tuple[object, list[int]]] = WeakKeyDictionary()
"""The last result of `encode_after`, because all the prompts of a request share a forced prefix."""


def encode_after(tokenizer: Tokenizer, context: Sequence[int], text: str) -> list[int]:
    """Return ids that decode to `text` after `context`. `encode_plain` may add a leading space."""
    state = Detokenizer(tokenizer.token_cache, context).state
    known = _ENCODED.get(tokenizer)
    if known is None or known[0] != (text, state):
        encode = tokenizer.encode_plain
        options = [encode(text), encode("\n" + text)[len(encode("\n")) :]]
        ids = next((ids for ids in options if tokenizer.decode(ids, context) == text), options[0])
        known = _ENCODED[tokenizer] = (text, state), ids
    return list(known[1])


def is_thinking(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool | None:
    """Return True if the prompt ends by opening a thought, False if by closing one, or None."""
    reply_format = tokenizer.spec.reply_format
    decoder = _variant(tokenizer, None, thoughts=True, calls=False, literal=False)
    enough = 2 * len("".join(reply_format.thought).encode())
    return reply_format.is_thinking(decoder.decode(prompt[-enough:]))


def reply_tokenizer(tokenizer: Tokenizer, chat: Chat | None, literal: bool = False) -> Tokenizer:
    """Return a tokenizer that decodes the special tokens which mark reasoning and tool calls.

    With `literal`, it also keeps the spaces between words, because a grammar matches token bytes.
    """
    thoughts, calls = bool(chat and chat.reasoning), bool(chat and chat.functions)
    return _variant(tokenizer, chat, thoughts, calls, literal)


def _variant(
    tokenizer: Tokenizer, chat: Chat | None, thoughts: bool, calls: bool, literal: bool
) -> Tokenizer:
    spec = tokenizer.spec
    if not (thoughts or calls or (literal and spec.joins_words)):
        return tokenizer
    variants = _VARIANTS.setdefault(tokenizer, {})
    if (key := (chat and chat.tool_format, thoughts, calls, literal)) not in variants:
        reply_format = spec.format_for(chat) if chat else spec.reply_format
        changed = replace(
            spec,
            visible_tokens=spec.markers_in(reply_format.patterns(thoughts, calls)),
            # With calls, the header holds the function's name, so it must not be stripped.
            reply_header=None if calls else spec.reply_header,
            joins_words=spec.joins_words and not literal,
        )
        same = (one for one in variants.values() if one.spec == changed)
        variants[key] = next(same, None) or Tokenizer(changed)
    return variants[key]
