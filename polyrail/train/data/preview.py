"""Shows examples as they will be trained, for `--dry-run`."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby

from polyrail.text.tokenizer import Tokenizer
from polyrail.train.data.examples import Dataset, Row

SHOWN = 3
OPENING, CLOSING = "⟦", "⟧"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""These are shown as escapes, since a terminal would obey them."""


def preview(data: Dataset, tokenizer: Tokenizer | None) -> Iterator[str]:
    spell = _speller(tokenizer)
    for number in range(min(SHOWN, len(data))):
        for row in data[number].rows:
            yield f"--- example {number + 1}: {len(row.ids)} tokens, {row.scored.sum()} scored ---"
            yield _marked(row, spell)
    yield f"--- {len(data):,} examples. The loss counts the tokens in {OPENING} {CLOSING}. ---"


def _speller(tokenizer: Tokenizer | None) -> Callable[[int], bytes]:
    """Unlike decoding, this shows special tokens."""
    if tokenizer is None:
        return lambda token: b" %d" % token
    added = {one.id: text.encode() for text, one in tokenizer.spec.vocabulary.added_tokens.items()}
    return lambda token: added.get(token) or tokenizer.token_bytes(token) or b"<%d>" % token


def _marked(row: Row, spell: Callable[[int], bytes]) -> str:
    text, tokens = "", zip([False, *row.scored], row.ids.tolist(), strict=True)
    for is_scored, run in groupby(tokens, lambda pair: pair[0]):
        piece = b"".join(spell(token) for _, token in run).decode(errors="backslashreplace")
        text += f"{OPENING}{piece}{CLOSING}" if is_scored else piece
    return CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)
