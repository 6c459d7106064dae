"""Rows of plain text, JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import ijson

from polyrail.errors import OptionError, RequestError, first_line
from polyrail.rows.columns import Columns, Row
from polyrail.text.lines import LONGEST, UNDECODABLE

Lines = Iterable[tuple[int, str]]
CHUNK = 1 << 16
TOO_DEEP = "The row's JSON is nested too deeply or has a huge number."


def filled(row: Row, read_cells: Callable[[], dict[str, Any]]) -> Row:
    """Gives the row its cells or its fault. A row with invalid bytes gets both, to keep its id."""
    try:
        if len(row.source) > LONGEST:
            raise RequestError(f"The {row.unit} has more than {LONGEST:,} characters. Split it.")
        row.cells = read_cells()
        if UNDECODABLE in row.source:
            raise RequestError(f"The {row.unit} has invalid bytes. Save the file as UTF-8.")
    except RequestError as error:
        row.fault = error
    return row


def plain_rows(path: Path, lines: Lines, columns: Columns) -> Iterator[Row]:
    for number, text in lines:
        yield filled(Row(path, "line", number, text), partial(dict, {columns.known[0]: text}))


def json_line_rows(path: Path, lines: Lines, columns: Columns) -> Iterator[Row]:
    def cells(text: str) -> dict[str, Any]:
        return _cells_of(_parsed(text), columns)

    for number, text in lines:
        yield filled(Row(path, "line", number, text), partial(cells, text))


def is_json_document(start: str, suffix: str) -> bool:
    """Whether a file that starts so is an array or indented objects, and not JSON Lines."""
    if suffix == ".json" and (start.startswith("[") or start.strip() == "{"):
        return True
    return bool(re.match(r'\[\s*(\{\s*("|$)|$)', start))


def json_document_rows(path: Path, file: TextIO, first: str, columns: Columns) -> Iterator[Row]:
    for number, item in enumerate(_items(path, file, first), 1):
        yield record_row(
            path, number, {columns.known[0]: item} if type(item) is str else item, columns
        )


def record_row(path: Path, number: int, record: object, columns: Columns) -> Row:
    """A row that a library has already parsed."""
    try:
        source = json.dumps(record, ensure_ascii=False, default=str)
    except RecursionError:
        return Row(path, "row", number, "", fault=RequestError(TOO_DEEP))
    return filled(Row(path, "row", number, source), partial(_cells_of, record, columns))


def _items(path: Path, file: TextIO, first: str) -> Iterator[Any]:
    """An array's items, or the objects that follow one another. Only one chunk's are held."""
    items, prefix = ijson.sendable_list(), "item" if first.lstrip().startswith("[") else ""
    parser = ijson.items_coro(items, prefix, use_float=True, multiple_values=True)
    opening = (first[at : at + CHUNK] for at in range(0, len(first), CHUNK))
    count = unfinished = 0
    try:
        for chunk in chain(opening, iter(partial(file.read, CHUNK), "")):
            valid, bad, _ = chunk.partition(UNDECODABLE)
            if valid:
                parser.send(valid.encode())
            unfinished = 0 if items else unfinished + len(chunk)
            count += len(items)
            yield from items
            items.clear()
            if bad:
                raise OptionError(f"{path}, row {count + 1}: not UTF-8 text. Save it as UTF-8.")
            if unfinished > LONGEST:
                raise OptionError(
                    f"{path}, row {count + 1}: over {LONGEST:,} characters. Split it."
                )
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        place = f"{path}, row {count + len(items) + 1}"
        raise OptionError(f"{place}: not JSON ({first_line(error)}).") from None
    yield from items


def _parsed(text: str) -> object:
    try:
        # Spreadsheet exports write NaN for an empty cell, and leave tabs unescaped.
        return json.loads(text, strict=False, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise RequestError(f"The line is not JSON ({error.msg}: column {error.colno}).") from None
    except (ValueError, RecursionError):
        raise RequestError(TOO_DEEP) from None


def _cells_of(record: object, columns: Columns) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise RequestError(
            f'A row must be a JSON object, such as {{"{columns.known[0]}": "Hello"}}.'
        )
    return columns.named(record.items())
