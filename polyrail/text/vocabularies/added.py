"""Special and added tokens, for a vocabulary whose own file has none."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from polyrail.models.files import blaming
from polyrail.text.files import read_optional
from polyrail.text.spec import AddedToken, EncodePieces, Vocabulary


class WithAddedTokens:
    """Extends `base` with a family's special tokens, and those that a fine-tune added."""

    def __init__(
        self,
        base: Vocabulary,
        special: Mapping[str, int],
        folder: Path,
        patterns: Mapping[str, str] | None = None,
    ) -> None:
        """`patterns` has a regex for each token that is recognised only in some contexts."""
        self._base = base
        self.byte_level = base.byte_level
        self._ids = dict(special)
        self._bytes: dict[int, bytes | None] = dict.fromkeys(special.values())
        for text, id_, is_special in _read_added(folder):
            if text and text not in self._ids and id_ not in self._bytes:
                self._ids[text] = id_
                self._bytes[id_] = None if is_special else text.encode()
        self._patterns = patterns or {}
        self._added = self._splitter(self._ids)
        self.added_tokens: Mapping[str, AddedToken] = {
            text: AddedToken(id_, self._bytes[id_] is None, self._patterns.get(text))
            for text, id_ in self._ids.items()
        }

    def encode(self, text: str) -> list[int]:
        return self._encode(self._added, text)

    def pieces_encoder(self, control_ids: Collection[int]) -> EncodePieces:
        others = self._splitter([text for text, id_ in self._ids.items() if id_ not in control_ids])

        def encode(pieces: Sequence[str | int]) -> list[int]:
            each = ([one] if isinstance(one, int) else self._encode(others, one) for one in pieces)
            return [token for ids in each for token in ids]

        return encode

    def _splitter(self, texts: Collection[str]) -> re.Pattern[str]:
        longest_first = sorted(texts, key=len, reverse=True)
        choices = "|".join(self._patterns.get(text, re.escape(text)) for text in longest_first)
        return re.compile(f"({choices or '(?!)'})")

    def _encode(self, added: re.Pattern[str], text: str) -> list[int]:
        ids = []
        for place, part in enumerate(added.split(text)):
            ids += [self._ids[part]] if place % 2 else self._base.encode(part)
        return ids

    def token_bytes(self, token: int, starts_text: bool) -> bytes | None:
        if token in self._bytes:
            return self._bytes[token]
        return self._base.token_bytes(token, starts_text)


def _read_added(folder: Path) -> list[tuple[str, int, bool]]:
    """Return each added token's text and id, and whether it is special."""
    settings = read_optional(folder / "tokenizer_config.json")
    with blaming(folder / "tokenizer_config.json"):
        added = [
            (str(token["content"]), int(id_), bool(token.get("special")))
            for id_, token in settings.get("added_tokens_decoder", {}).items()
        ]
    older = read_optional(folder / "added_tokens.json")
    with blaming(folder / "added_tokens.json"):
        return added + [(text, int(id_), False) for text, id_ in older.items()]
