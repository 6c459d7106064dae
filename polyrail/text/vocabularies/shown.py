"""A vocabulary that shows a few of its special tokens, for a reader that looks for them."""

from collections.abc import Iterable, Mapping

from polyrail.text.vocabularies.base import Vocabulary


def hidden_among(vocabulary: Vocabulary, texts: Iterable[str]) -> dict[int, str]:
    """Those of the texts that are special tokens, by id."""
    hidden = {}
    for text in texts:
        ids = [one for one in vocabulary.encode(text) if vocabulary.spell(one, False) != b" "]
        if len(ids) == 1 and vocabulary.spell(ids[0], False) is None:
            hidden[ids[0]] = text
    return hidden


class WithShownTokens:
    def __init__(self, plain: Vocabulary, shown: Mapping[int, str]) -> None:
        self._plain, self._shown = plain, shown
        self.byte_level = plain.byte_level

    def encode(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def spell(self, token: int, opens_text: bool) -> bytes | None:
        if token in self._shown:
            return self._shown[token].encode()
        return self._plain.spell(token, opens_text)
