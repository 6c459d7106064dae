"""A `tokenizer.json`, run by Hugging Face's tokenizers library."""

import re

import tokenizers

from polyrail.text.spec import REPLACEMENT

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes printable bytes as themselves, and the rest from U+0100 on.
PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*PRINTABLE}))
}


def is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["Ã", "©"]) == "é"


class HuggingFaceVocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self.byte_level = is_byte_level(backend)
        self._join = " ".join if backend.decoder is None else backend.decoder.decode
        added = backend.get_added_tokens_decoder()
        self._special = {id_ for id_, token in added.items() if token.special}

    def special_ids_around_text(self) -> tuple[list[int], list[int]]:
        """Return the ids that the post-processor puts before a text, and after it."""
        one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")
        processed = self._backend.post_process(one_token)
        place = processed.special_tokens_mask.index(0)
        return processed.ids[:place], processed.ids[place + 1 :]

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run while it works through a long prompt.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        piece = self._backend.id_to_token(token) if 0 <= token < 2**32 else None
        if piece is None or token in self._special:
            return None
        # Decoders may strip the ends of a text, so decode the token between two dummy tokens.
        before = [] if starts_text else ["a"]
        after = self._join(["a", "a"])[1:]
        text: str = self._join([*before, piece, "a"])[len(before) : -len(after)]
        if REPLACEMENT in text:  # The token may hold only a part of a character.
            if byte := BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if self.byte_level and all(letter in BYTE_OF for letter in piece):
                return bytes(BYTE_OF[letter] for letter in piece)
        return text.encode()
