"""CPM: SentencePiece over Chinese words, with placeholder characters for space and newline."""

from pathlib import Path

from polyrail.text.chinese import split_words, without_accents
from polyrail.text.files import read_optional
from polyrail.text.spec import TokenizerSpec
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.sentencepiece import SentencePieceVocabulary

SPECIAL = ("<pad>", "<mask>", "<cls>", "<sep>", "<eop>", "<eod>")
TO_PLACEHOLDERS = str.maketrans(" \n", "▂▃")
FROM_PLACEHOLDERS = str.maketrans("▂▃", " \n", " ")


def load(path: Path) -> TokenizerSpec:
    """Unlike transformers' class, which copies XLNet, this appends no <sep> and <cls>."""
    base = SentencePieceVocabulary(path)
    settings = read_optional(path.parent / "tokenizer_config.json")
    words = CpmVocabulary(
        base, bool(settings.get("keep_accents")), bool(settings.get("do_lower_case"))
    )
    special = base.special | base.find(SPECIAL)
    return TokenizerSpec(
        WithAddedTokens(words, special, path.parent),
        eos_token_id=special.get("</s>"),
        end_of_turn_ids=[special["<eod>"]] if "<eod>" in special else [],
        special_tokens_map={"bos_token": "<s>", "eos_token": "</s>"},
    )


class CpmVocabulary:
    byte_level = False

    def __init__(self, base: SentencePieceVocabulary, keep_accents: bool, lower_case: bool) -> None:
        self._base, self._keep_accents, self._lower_case = base, keep_accents, lower_case

    def encode(self, text: str) -> list[int]:
        spaced = " ".join(word.translate(TO_PLACEHOLDERS) for word in split_words(text))
        text = " ".join(spaced.split())
        text = text if self._keep_accents else without_accents(text)
        return self._base.encode(text.lower() if self._lower_case else text)

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        if (data := self._base.token_bytes(token, starts_text=False)) is None:
            return None
        text = data.decode(errors="surrogateescape").translate(FROM_PLACEHOLDERS)
        return text.encode(errors="surrogateescape")
