"""Draws a sample of the documents in a file of plain text or JSON Lines."""

import heapq
import json
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import TextIO

from polyrail.errors import OptionError, RequestError
from polyrail.quantize.windows import Document
from polyrail.text.lines import LONGEST, UNDECODABLE, is_json_lines, open_text, parsed
from polyrail.text.messages import check_characters, plain_messages

PASSAGE = 4000
"""The most characters in a passage. A longer text is split, so that all of it can be sampled."""


def sample_documents(path: Path, most: int) -> list[Document]:
    """Returns up to `most` distinct documents, chosen and ordered by hash so that runs agree."""
    kept: dict[bytes, Document] = {}
    with open_text(path) as file:
        for document in _documents(file, path):
            serialized = json.dumps(document.content, sort_keys=True)
            kept.setdefault(blake2b(serialized.encode()).digest(), document)
            if len(kept) > 2 * most:
                kept = {key: kept[key] for key in heapq.nsmallest(most, kept)}
    if not kept:
        raise OptionError(f"{path} holds no text. Give text like that which the model will read.")
    return [kept[key] for key in heapq.nsmallest(most, kept)]


def _documents(file: TextIO, path: Path) -> Iterator[Document]:
    lines = _lines(file, path)
    first = next((one for one in lines if one[1].strip()), None)
    if first is None:
        return
    if not is_json_lines(path, first[1].strip()):
        yield from _passages(chain([first], lines))
        return
    for place, line in chain([first], lines):
        try:
            if line.strip():
                yield from _row(place, line)
        except RequestError as error:
            raise OptionError(f"{place}: {error}") from None


def _lines(file: TextIO, path: Path) -> Iterator[tuple[str, str]]:
    """Yields each line with its location for error messages. A very long line comes in pieces."""
    number = 1
    while line := file.readline(LONGEST):
        place = f"{path}, line {number}"
        if UNDECODABLE in line:
            raise OptionError(f"{place}: not UTF-8 text. Save it as UTF-8.")
        if "\0" in line:
            raise OptionError(f"{place}: a NUL byte, as in a binary file. Give text without any.")
        yield place, line.removeprefix("\ufeff")
        number += line.endswith("\n")


def _row(place: str, line: str) -> Iterator[Document]:
    if len(line) >= LONGEST:
        raise RequestError(f"The line has more than {LONGEST:,} characters. Split or cut it.")
    record = parsed(line, example='{"text": "Hello"}')
    text, messages = record.get("text"), record.get("messages")
    if messages:
        yield Document(place, plain_messages(messages))
    elif isinstance(text, str):
        check_characters(text)
        yield from _passages((place, one) for one in text.splitlines(keepends=True))
    elif text is not None or "text" not in record:
        found = ", ".join(f"{key}: {type(value).__name__}" for key, value in record.items())
        raise RequestError(f"A row needs a string as text, or messages. This has {{{found:.200}}}.")


def _passages(lines: Iterable[tuple[str, str]]) -> Iterator[Document]:
    """Groups consecutive lines into passages, and splits a line only if it exceeds a passage."""
    start, passage = "", ""
    for place, line in lines:
        for at in range(0, len(line), PASSAGE):
            piece = line[at : at + PASSAGE]
            if len(passage) + len(piece) > PASSAGE:
                yield from _unless_blank(start, passage)
                passage = ""
            start, passage = start if passage else place, passage + piece
    yield from _unless_blank(start, passage)


def _unless_blank(place: str, passage: str) -> Iterator[Document]:
    if passage.strip():
        # End with one line break, so that the last word does not run into the next passage.
        yield Document(place, passage.rstrip() + "\n")
