"""A SentencePiece model, run by its own library."""

from collections.abc import Iterable
from pathlib import Path

from polyrail.models.files import blaming, read_bytes


class SentencePieceVocabulary:
    byte_level = False

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = SentencePieceProcessor()
        with blaming(path, "is truncated or damaged"):
            self._model.LoadFromSerializedProto(read_bytes(path))
        self.size: int = self._model.vocab_size()
        self.eos: int = self._model.eos_id()
        ends = (self._model.unk_id(), self._model.bos_id(), self.eos)
        self.special: dict[str, int] = {self._model.IdToPiece(id_): id_ for id_ in ends if id_ >= 0}
        """`<unk>`, `<s>` and `</s>`, which the library does not look for in text."""

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._model.Encode(text)
        return ids

    def spelt_out(self, token: int) -> list[int]:
        """Return an id for each character of a token."""
        return list(map(self._model.PieceToId, self._model.IdToPiece(token)))

    def tokenize(self, text: str) -> list[str]:
        pieces: list[str] = self._model.EncodeAsPieces(text)
        return pieces

    def find(self, pieces: Iterable[str]) -> dict[str, int]:
        """Return the ids of the given tokens, leaving out those that the model lacks."""
        ids = {piece: self._model.PieceToId(piece) for piece in pieces}
        return {piece: id_ for piece, id_ in ids.items() if not self._model.IsUnknown(id_)}

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        model = self._model
        if not 0 <= token < self.size or model.IsControl(token) or model.IsUnknown(token):
            return None
        piece: str = model.IdToPiece(token)
        if model.IsByte(token):
            return bytes([int(piece.strip("<>"), 16)])
        text: str = model.Decode([token]) if starts_text else piece.replace("▁", " ")
        return text.encode()
