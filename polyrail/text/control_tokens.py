"""Keeps a control token that a user spells out from becoming that token.

A template returns one string, in which the user's text and the template's own look alike. So the
conversation is rendered a second time, with a stand-in for each character of the user's that could
start a control token. The control tokens in that text are the template's, even if the template
trims, splits or joins the messages.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection
from functools import cached_property

from polyrail.errors import RequestError
from polyrail.text.spec import EncodePieces, WholeVocabulary

Mask = Callable[[str], str]

STAND_INS = (range(0xA000, 0xA48D), range(0x20000, 0x2A6D7))
"""Rare letters with no case, so that a template's filters leave them as they are."""
COMPATIBILITY_FORMS = range(0xFE10, 0xFFEF)
"""Such as the full-width bracket, which a tokenizer's normaliser may turn into a plain one."""


class ControlTokens:
    """The special tokens, and any other added token that the template writes as markup."""

    def __init__(self, vocabulary: WholeVocabulary, template_text: str) -> None:
        self._vocabulary = vocabulary
        self._tokens = {
            text: token
            for text, token in vocabulary.added_tokens.items()
            if token.is_special or (_is_markup(text) and text in template_text)
        }
        self._ids = frozenset(token.id for token in self._tokens.values())
        starts = {text.lstrip()[:1] for text in self._tokens} - {""}
        forms = map(chr, COMPATIBILITY_FORMS)
        self._starts = starts | {c for c in forms if unicodedata.normalize("NFKC", c) in starts}

    def encode(self, render: Callable[[Mask | None], str], untrusted: str) -> list[int]:
        """`render` applies its mask to the text that users wrote, all of which is `untrusted`."""
        text = render(None)
        ids = self._vocabulary.encode(text)
        if not (starts := [start for start in self._starts if start in untrusted]):
            return ids
        stand_ins = dict(zip(starts, _unused_letters(text + untrusted, len(starts)), strict=True))
        table = str.maketrans(stand_ins)
        parts = self._splitter.split(render(lambda one: one.translate(table)))
        written = [self._tokens[part].id for part in parts[1::2]]
        if written == [token for token in ids if token in self._ids]:
            return ids
        pieces: list[str | int] = [_restored(part, stand_ins) for part in parts]
        pieces[1::2] = written
        return self._encode_pieces(pieces)

    @cached_property
    def _splitter(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokens, key=len, reverse=True)
        choices = (self._tokens[text].pattern or re.escape(text) for text in longest_first)
        return re.compile(f"({'|'.join(choices)})")

    @cached_property
    def _encode_pieces(self) -> EncodePieces:
        return self._vocabulary.pieces_encoder(self._ids)


def _is_markup(text: str) -> bool:
    """Some vocabularies also add words and runs of whitespace, which are ordinary text."""
    return len(text.strip()) > 2 and not text.strip()[0].isalnum() and any(map(str.isalpha, text))


def _unused_letters(text: str, count: int) -> Collection[str]:
    used, escapes, letters = set(text), set(re.findall(r"\\u[0-9a-f]{4}", text)), list[str]()
    for letter in (chr(code) for block in STAND_INS for code in block):
        if letter not in used and _escaped(letter)[:6] not in escapes:
            letters.append(letter)
            if len(letters) == count:
                return letters
    raise RequestError("The conversation has too many different rare letters. Shorten it.")


def _restored(text: str, stand_ins: dict[str, str]) -> str:
    for character, stand_in in stand_ins.items():
        text = text.replace(stand_in, character).replace(_escaped(stand_in), _escaped(character))
    return text


def _escaped(character: str) -> str:
    """As it appears in a template that writes JSON in ASCII."""
    return json.dumps(character)[1:-1]
