"""Packs the user's documents into windows of tokens: some to calibrate on, and some to test on."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from polyrail.errors import OptionError, RequestError
from polyrail.text.messages import Conversation
from polyrail.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

HELD_OUT = 4
"""How many windows are kept for testing. A short text gives up only an eighth of its windows."""
SHORTEST = 16


class Document(NamedTuple):
    place: str
    """Where it came from, for errors."""
    content: str | Conversation


class Windows(NamedTuple):
    calibration: list[list[int]]
    held_out: list[list[int]]


def split_into_windows(
    documents: Iterable[Document], tokenizer: Tokenizer, count: int, length: int
) -> Windows:
    """Only as many documents are read as fill `count` windows and the held-out ones."""
    windows = list(islice(_packed(documents, tokenizer, length), count + HELD_OUT))
    if len(windows) < 2:
        raise OptionError(
            f"The text is too short to fill one window of {length} tokens and start another. "
            f"Give more of it: {(count + HELD_OUT) * length:,} tokens would all be used."
        )
    held = max(len(windows) - count, min(HELD_OUT, len(windows) // 8), 1)
    if len(windows) - held < count:
        logger.warning(
            "The text fills only %d of %d calibration windows. More would give a better model.",
            len(windows) - held,
            count,
        )
    return Windows(windows[held:], windows[:held])


def _packed(
    documents: Iterable[Document], tokenizer: Tokenizer, length: int
) -> Iterator[list[int]]:
    # Some models predict badly without BOS, so a window that starts in mid-document gets it too.
    pairs = zip(tokenizer.encode("").ids, tokenizer.encode("a").ids, strict=False)
    opening = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    window: list[int] = []
    for document in documents:
        window += _encoded(document, tokenizer)
        while len(window) >= length:
            yield window[:length]
            window = [*opening, *window[length:]] if len(window) > length else []
    if len(window) >= SHORTEST:
        yield window


def _encoded(document: Document, tokenizer: Tokenizer) -> list[int]:
    try:
        if isinstance(document.content, str):
            return tokenizer.encode(document.content).ids
        return tokenizer.encode_chat(document.content).ids
    except RequestError as error:
        raise OptionError(f"{document.place}: {error}") from None
