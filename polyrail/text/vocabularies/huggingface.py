"""A `tokenizer.json`, run by Hugging Face's tokenizers library."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence

import tokenizers

from polyrail.text.spec import REPLACEMENT, AddedToken, EncodePieces, PairLayout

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
        self.added_tokens: Mapping[str, AddedToken] = {
            token.content: AddedToken(id_, token.special) for id_, token in added.items()
        }

    def special_ids_around_text(self) -> tuple[list[int], list[int]]:
        """Return the ids that the post-processor puts before a text, and after it."""
        processed = self._backend.post_process(_one_token())
        place = processed.special_tokens_mask.index(0)
        return processed.ids[:place], processed.ids[place + 1 :]

    def pair_layout(self) -> PairLayout:
        processed = self._backend.post_process(_one_token(), _one_token())
        marked = zip(processed.ids, processed.special_tokens_mask, strict=True)
        return PairLayout(
            [id_ if is_added else None for id_, is_added in marked], processed.type_ids
        )

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run while it works through a long prompt.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def pieces_encoder(self, control_ids: Collection[int]) -> EncodePieces:
        return AliasedTokenizer(self._backend, control_ids).encode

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


class AliasedTokenizer:
    """The same tokenizer, but its control tokens have secret names that no text can spell.

    Encoding the pieces one by one would be wrong, because a token can swallow the whitespace next
    to it, and the start of a text may gain a space.
    """

    def __init__(self, original: tokenizers.Tokenizer, control_ids: Collection[int]) -> None:
        self._original, self._control_ids = original, control_ids
        self._backend = backend = tokenizers.Tokenizer(original.model)  # The model is shared.
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        secret, added = secrets.token_hex(8), original.get_added_tokens_decoder()
        self._aliases = {id_: f"<{secret}{id_}>" for id_ in control_ids}
        names = {id_: self._aliases.get(id_, token.content) for id_, token in added.items()}
        backend.add_tokens([_renamed(added[id_], name) for id_, name in names.items()])
        self._original_ids = {backend.token_to_id(name): id_ for id_, name in names.items()}

    def encode(self, pieces: Sequence[str | int]) -> list[int]:
        text = "".join(self._aliases[one] if isinstance(one, int) else one for one in pieces)
        ids = []
        for token in self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token in self._original_ids:
                ids.append(self._original_ids[token])
            else:
                ids += self._spelt_out(token) if token in self._control_ids else [token]
        return ids

    def _spelt_out(self, token: int) -> list[int]:
        """A Unigram model has its control tokens among its own pieces, and picks them for text."""
        model, text = self._original.model, self._original.id_to_token(token) or ""
        if text == getattr(model, "unk_token", "<unk>"):  # It stands for an unknown character.
            return [token]
        return [piece.id for character in text for piece in model.tokenize(character)]


def _one_token() -> tokenizers.Encoding:
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return tokenizers.AddedToken(name, **{flag: getattr(token, flag) for flag in flags})
