"""Token ids to text, by way of each token's bytes.

A token is spelled once and remembered, so a stream never decodes its earlier tokens again.
"""

import codecs
from collections.abc import Sequence
from copy import copy
from functools import cache

from polyrail.text.chinese import WordJoiner
from polyrail.text.vocabularies.base import Vocabulary

REPLACEMENT = "\ufffd"
ESCAPES_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)
MOST_UNFINISHED_BYTES = 3


class Speller:
    """Knows the bytes of every token of one vocabulary."""

    def __init__(self, vocabulary: Vocabulary, joins_words: bool = False) -> None:
        self.joins_words = joins_words
        self.byte_level = vocabulary.byte_level
        self.spell = cache(vocabulary.spell)

    def starts_inside_character(self, token: int) -> bool:
        return b"\x80" <= (self.spell(token, False) or b"") < b"\xc0"

    def read(self, data: bytes, final: bool) -> tuple[str, bytes]:
        """The text in `data`, and the bytes of a last character that may yet be completed."""
        if self.byte_level:
            text, used = codecs.utf_8_decode(data, "replace", final)
            return text, data[used:]
        # Tokenizers with byte fallback show a U+FFFD for each bad byte, not for each bad sequence.
        text, used = codecs.utf_8_decode(data, "surrogateescape", final)
        return text.translate(ESCAPES_TO_REPLACEMENT), data[used:]


class Detokenizer:
    """Turns the tokens that follow `context` into whole characters, one token at a time."""

    __slots__ = ("_at_start", "_joiner", "_speller", "_unfinished")

    def __init__(self, speller: Speller, context: Sequence[int] = ()) -> None:
        self._speller = speller
        self._at_start = True
        tail = b""
        for token in reversed(context):
            if (data := speller.spell(token, False)) is not None:
                self._at_start = False
                tail = data + tail
                if len(tail) >= MOST_UNFINISHED_BYTES:
                    break
        _, self._unfinished = speller.read(tail, final=False)
        self._joiner = None
        if speller.joins_words:  # A special token has no text, and what follows it starts afresh.
            last = speller.spell(context[-1], False) if context else None
            self._joiner = WordJoiner((last or b"").decode())

    def fork(self) -> "Detokenizer":
        twin = copy(self)
        twin._joiner = copy(self._joiner)
        return twin

    def push(self, token: int) -> str:
        data = self._speller.spell(token, self._at_start)
        if data is None:
            return ""
        self._at_start = False
        text, self._unfinished = self._speller.read(self._unfinished + data, final=False)
        return self._joiner.push(text) if self._joiner else text

    def finish(self) -> str:
        """What stands for a character that was cut short."""
        text, self._unfinished = self._speller.read(self._unfinished, final=True)
        return text
