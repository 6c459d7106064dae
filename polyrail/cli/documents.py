"""Draws a sample of the documents in a data file."""

import heapq
import io
import json
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path

from polyrail.errors import OptionError, RequestError
from polyrail.quantize.windows import Document
from polyrail.rows import Columns, PlainText, Row, RowFile, open_rows, structured
from polyrail.text.messages import check_characters, plain_messages

PASSAGE = 4000
"""The most characters in a passage. A longer text is split, so that all of it can be sampled."""
COLUMNS = ("text", "messages")


def sample_documents(path: Path, most: int, columns: str | None = None) -> list[Document]:
    """Returns up to `most` distinct documents, chosen and ordered by hash so that runs agree."""
    kept: dict[bytes, Document] = {}
    with open_rows(path, Columns(COLUMNS, columns)) as file:
        for document in _documents(file):
            serialized = json.dumps(document.content, sort_keys=True, default=str)
            kept.setdefault(blake2b(serialized.encode()).digest(), document)
            if len(kept) > 2 * most:
                kept = {key: kept[key] for key in heapq.nsmallest(most, kept)}
    if not kept:
        raise OptionError(f"{path} holds no text. Give text like that which the model will read.")
    return [kept[key] for key in heapq.nsmallest(most, kept)]


def _documents(file: RowFile) -> Iterator[Document]:
    if isinstance(file, PlainText):
        yield from _passages(_lines(file))
    else:
        for row in file:
            yield from _documents_in(row)


def _lines(file: PlainText) -> Iterator[tuple[str, str]]:
    """Yields each line with its location for error messages. A very long line comes in pieces."""
    for first, piece in file.pieces():
        for number, line in enumerate(io.StringIO(piece), first):
            place = f"{file.path}, line {number}"
            if "\0" in line:
                raise OptionError(
                    f"{place}: a NUL byte, as in a binary file. Give text without any."
                )
            yield place, line.removeprefix("\ufeff")


def _documents_in(row: Row) -> Iterator[Document]:
    with row.checked() as cells:
        text, messages = cells.get("text"), cells.get("messages")
        if messages:
            yield Document(row.place, plain_messages(structured(messages)))
        elif isinstance(text, str):
            check_characters(text)
            yield from _passages((row.place, one) for one in text.splitlines(keepends=True))
        elif text is not None or "text" not in cells:
            found = ", ".join(f"{key}: {type(value).__name__}" for key, value in cells.items())
            raise RequestError(
                f"A row needs a string as text, or messages. This has {{{found:.200}}}. "
                "Name the column, as in --columns text=NAME."
            )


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
