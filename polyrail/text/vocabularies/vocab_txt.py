"""Vocabularies whose ids come from PaddleNLP's `vocab.txt`."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from polyrail.errors import ModelError
from polyrail.models.files import blaming, get_again, read_text
from polyrail.text.chinese import CHINESE, split_words, without_accents
from polyrail.text.vocabularies.sentencepiece import SentencePieceVocabulary

SPECIAL = re.compile(r"\[(PAD|UNK|CLS|SEP|MASK|CHAT|KNOW|RECO)\]|</?s>|<unk>")
ASCII_PUNCTUATION = str.maketrans("\u201c\u201d\u2018\u2019\u2014", "\"\"''-")
SYMBOL = "[\\p{S}\u00b2\u00b5\u00ba\u00d8\u014b\u01b1\u3007]"
"""PaddleNLP splits text at these symbols, as BERT does at punctuation."""


class VocabTxt:
    """Each line has a token, and may have a tab and an id. The default id is the line number."""

    def __init__(self, path: Path, needed: Collection[str]) -> None:
        self.ids: dict[str, int] = {}
        with blaming(path):
            for number, line in enumerate(read_text(path).removesuffix("\n").split("\n")):
                token, _, stated = line.partition("\t")
                self.ids[token] = int(stated or number)
        if missing := [token for token in needed if token not in self.ids]:
            raise ModelError(f"{path} lacks the token {missing[0]}. {get_again(path)}")
        self.special = {token: id_ for token, id_ in self.ids.items() if SPECIAL.fullmatch(token)}
        hidden = set(self.special.values())
        self.text_of: Mapping[int, str] = {
            id_: token for token, id_ in self.ids.items() if id_ not in hidden
        }


class PlatoVocabulary:
    """SentencePiece tokenizes one word at a time, and `vocab.txt` gives the tokens' ids."""

    byte_level = False

    def __init__(self, pieces: SentencePieceVocabulary, tokens: VocabTxt, lower_case: bool) -> None:
        self._pieces, self._tokens, self._lower_case = pieces, tokens, lower_case
        self._is_chinese = any(map(CHINESE.search, tokens.ids))

    def encode(self, text: str) -> list[int]:
        text = without_accents(" ".join(split_words(text)) if self._is_chinese else text)
        words = (text.lower() if self._lower_case else text).translate(ASCII_PUNCTUATION).split()
        ids, unknown = self._tokens.ids, self._tokens.ids["[UNK]"]
        return [
            ids.get(piece, unknown)
            for word in words
            for piece in self._pieces.tokenize(_without_controls(word))
        ]

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        piece = self._tokens.text_of.get(token)
        return None if piece is None else piece.replace("▁", " ").encode()


def _without_controls(word: str) -> str:
    return "".join(c for c in word if not unicodedata.category(c).startswith("C"))


class WordPieceVocabulary:
    """BERT's WordPiece, as UNIMO uses it."""

    byte_level = False

    def __init__(self, tokens: VocabTxt, lower_case: bool) -> None:
        self._tokens = tokens
        self._backend = tokenizers.Tokenizer(models.WordPiece(tokens.ids, unk_token="[UNK]"))
        self._backend.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
        symbols = pre_tokenizers.Split(tokenizers.Regex(SYMBOL), "isolated")
        self._backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.BertPreTokenizer(), symbols]
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text).ids
        return ids

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        if (piece := self._tokens.text_of.get(token)) is None:
            return None
        return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
