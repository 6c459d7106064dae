"""A vocabulary that shows a few of its special tokens, for a reader that looks for them."""

from collections.abc import Iterable, Mapping

from polyrail.text.vocabularies.base import Vocabulary


def special_token_ids(vocabulary: Vocabulary, texts: Iterable[str]) -> dict[int, str]:
    """Those of the texts that are special tokens, by id."""
    hidden = {}
    for text in texts:
        ids = [one for one in vocabulary.encode(text) if vocabulary.token_bytes(one, False) != b" "]
        if len(ids) == 1 and vocabulary.token_bytes(ids[0], False) is None:
            hidden[ids[0]] = text
    return hidden


class WithVisibleTokens:
    def __init__(self, plain: Vocabulary, shown: Mapping[int, str]) -> None:
        self._plain, self._shown = plain, shown
        self.byte_level = plain.byte_level

    def encode(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        if token in self._shown:
            return self._shown[token].encode()
        return self._plain.token_bytes(token, starts_text)
