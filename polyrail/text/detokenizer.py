"""Incremental detokenization. It works on each token's bytes, and never decodes a token twice."""

import codecs
from collections.abc import Sequence
from copy import copy
from functools import cache

from polyrail.text.chinese import WordJoiner
from polyrail.text.spec import REPLACEMENT, TokenizerSpec

ESCAPES_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)
MAX_PENDING_BYTES = 3


class TokenCache:
    """The bytes and text of the tokens seen so far. All detokenizers of a tokenizer share it."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.joins_words, self.byte_level = spec.joins_words, spec.vocabulary.byte_level

        @cache
        def token_bytes(token: int, starts_text: bool) -> bytes | None:
            return spec.visible_tokens.get(token) or spec.vocabulary.token_bytes(token, starts_text)

        self.token_bytes = token_bytes
        self.texts: dict[int, str] = {}
        """What a token adds in the middle of a text, if it does not end inside a character."""

    def starts_inside_character(self, token: int) -> bool:
        return b"\x80" <= (self.token_bytes(token, False) or b"") < b"\xc0"


class Detokenizer:
    """Turns the tokens that follow `context` into whole characters, one token at a time."""

    __slots__ = ("_at_start", "_cache", "_joiner", "_pending")

    def __init__(self, token_cache: TokenCache, context: Sequence[int] = ()) -> None:
        self._cache = token_cache
        self._at_start = True
        tail = self._pending = b""
        for token in reversed(context):
            if (data := token_cache.token_bytes(token, False)) is not None:
                self._at_start = False
                tail = data + tail
                if len(tail) >= MAX_PENDING_BYTES:
                    break
        self._decode(tail)  # The context may end inside a character.
        self._joiner = None
        if token_cache.joins_words:  # After a special token, which has no bytes, a new text starts.
            last = token_cache.token_bytes(context[-1], False) if context else None
            self._joiner = WordJoiner((last or b"").decode())

    @property
    def state(self) -> object:
        """Two detokenizers with equal states give the same text for the same tokens."""
        return self._at_start, self._pending, self._joiner

    def fork(self) -> "Detokenizer":
        forked = copy(self)
        forked._joiner = copy(self._joiner)
        return forked

    def push(self, token: int) -> str:
        cacheable = not (self._pending or self._at_start or self._joiner)
        if cacheable and (text := self._cache.texts.get(token)) is not None:
            return text
        if (data := self._cache.token_bytes(token, self._at_start)) is None:
            return ""
        self._at_start = False
        text = self._decode(data)
        if cacheable and not self._pending:
            self._cache.texts[token] = text
        return self._joiner.push(text) if self._joiner else text

    def finish(self) -> str:
        """Return U+FFFD for a last character that is incomplete, and otherwise nothing."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, final: bool = False) -> str:
        """Decode UTF-8, and keep the bytes of an incomplete last character for the next call."""
        data, byte_level = self._pending + data, self._cache.byte_level
        # Tokenizers with byte fallback show a U+FFFD for each bad byte, not for each bad sequence.
        errors = "replace" if byte_level else "surrogateescape"
        text, used = codecs.utf_8_decode(data, errors, final)
        self._pending = data[used:]
        return text if byte_level else text.translate(ESCAPES_TO_REPLACEMENT)
