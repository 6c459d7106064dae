"""CPM: SentencePiece over Chinese words, with characters of its own for a space and a newline."""

from pathlib import Path

from polyrail.text.chinese import split_words, without_accents
from polyrail.text.files import read_optional
from polyrail.text.scheme import TokenizerScheme
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.pieces import Pieces

SPECIAL = ("<pad>", "<mask>", "<cls>", "<sep>", "<eop>", "<eod>")
TO_STAND_INS = str.maketrans(" \n", "▂▃")
FROM_STAND_INS = str.maketrans("▂▃", " \n", " ")


def load(path: Path) -> TokenizerScheme:
    """A prompt is not closed with <sep> and <cls>, which transformers' class has from XLNet."""
    pieces = Pieces(path)
    settings = read_optional(path.parent / "tokenizer_config.json")
    words = Words(pieces, bool(settings.get("keep_accents")), bool(settings.get("do_lower_case")))
    special = pieces.special | pieces.find(SPECIAL)
    return TokenizerScheme(
        WithAddedTokens(words, special, path.parent),
        eos=special.get("</s>"),
        turn_ends=[special["<eod>"]] if "<eod>" in special else [],
        named_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )


class Words:
    byte_level = False

    def __init__(self, pieces: Pieces, keep_accents: bool, lower_case: bool) -> None:
        self._pieces, self._keep_accents, self._lower_case = pieces, keep_accents, lower_case

    def encode(self, text: str) -> list[int]:
        spaced = " ".join(word.translate(TO_STAND_INS) for word in split_words(text))
        text = " ".join(spaced.split())
        text = text if self._keep_accents else without_accents(text)
        return self._pieces.encode(text.lower() if self._lower_case else text)

    def spell(self, token: int, opens_text: bool) -> bytes | None:
        if (data := self._pieces.spell(token, opens_text=False)) is None:
            return None
        text = data.decode(errors="surrogateescape").translate(FROM_STAND_INS)
        return text.encode(errors="surrogateescape")
