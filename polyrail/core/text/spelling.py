"""Token ids to text, by way of each token's bytes.

A token is spelled once and remembered, so a stream never decodes its earlier tokens again.
"""

import codecs
import re
from collections.abc import Sequence
from functools import cache

import tokenizers

REPLACEMENT = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
ESCAPES_TO_REPLACEMENT = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)
MOST_UNFINISHED_BYTES = 3

# A byte-level vocabulary writes printable bytes as themselves, and the rest from U+0100 on.
PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*PRINTABLE}))
}


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["Ã", "©"]) == "é"


class Speller:
    """Knows the bytes of every token of one tokenizer."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._byte_level = is_byte_level(backend)
        self._join = " ".join if backend.decoder is None else backend.decoder.decode
        added = backend.get_added_tokens_decoder()
        self._special = {id_ for id_, token in added.items() if token.special}
        self.spell = cache(self._spell)

    def _spell(self, token: int, opens_text: bool) -> bytes | None:
        """None for a token that is hidden or unknown. One that opens a text may lose a space."""
        piece = self._backend.id_to_token(token) if 0 <= token < 2**32 else None
        if piece is None or token in self._special:
            return None
        # Decoders treat the ends of a text differently, so the piece is given neighbours.
        before = [] if opens_text else ["a"]
        after = self._join(["a", "a"])[1:]
        text: str = self._join([*before, piece, "a"])[len(before) : -len(after)]
        if REPLACEMENT in text:  # The token may hold only a part of a character.
            if byte := BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if self._byte_level and all(letter in BYTE_OF for letter in piece):
                return bytes(BYTE_OF[letter] for letter in piece)
        return text.encode()

    def read(self, data: bytes, final: bool) -> tuple[str, bytes]:
        """The text in `data`, and the bytes of a last character that may yet be completed."""
        if self._byte_level:
            text, used = codecs.utf_8_decode(data, "replace", final)
            return text, data[used:]
        # Tokenizers with byte fallback show a U+FFFD for each bad byte, not for each bad sequence.
        text, used = codecs.utf_8_decode(data, "surrogateescape", final)
        return text.translate(ESCAPES_TO_REPLACEMENT), data[used:]


class Detokenizer:
    """Turns the tokens that follow `context` into whole characters, one token at a time."""

    __slots__ = ("_at_start", "_speller", "_unfinished")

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

    def push(self, token: int) -> str:
        data = self._speller.spell(token, self._at_start)
        if data is None:
            return ""
        self._at_start = False
        text, self._unfinished = self._speller.read(self._unfinished + data, final=False)
        return text

    def finish(self) -> str:
        """What stands for a character that was cut short."""
        text, self._unfinished = self._speller.read(self._unfinished, final=True)
        return text
