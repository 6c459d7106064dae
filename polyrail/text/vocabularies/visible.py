"""Decodes chosen special tokens as text, so that the reply parser can find them."""

from collections.abc import Iterable, Mapping

from polyrail.text.vocabularies.base import Vocabulary


def special_token_ids(vocabulary: Vocabulary, texts: Iterable[str]) -> dict[int, str]:
    """Return the texts that are single special tokens, by their ids."""
    special = {}
    for text in texts:
        ids = [one for one in vocabulary.encode(text) if vocabulary.token_bytes(one, False) != b" "]
        if len(ids) == 1 and vocabulary.token_bytes(ids[0], False) is None:
            special[ids[0]] = text
    return special


class WithVisibleTokens:
    def __init__(self, base: Vocabulary, visible: Mapping[int, str]) -> None:
        self._base, self._visible = base, visible
        self.byte_level = base.byte_level

    def encode(self, text: str) -> list[int]:
        return self._base.encode(text)

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        if token in self._visible:
            return self._visible[token].encode()
        return self._base.token_bytes(token, starts_text)
