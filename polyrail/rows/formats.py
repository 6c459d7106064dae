"""Rows of plain text, JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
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
MAX_DEPTH = 200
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
    source = json.dumps(record, ensure_ascii=False, default=str)
    return filled(Row(path, "row", number, source), partial(_cells_of, record, columns))


def _items(path: Path, file: TextIO, first: str) -> Iterator[Any]:
    """An array's items, or the objects that follow one another.

    ijson's own `items` takes time and memory that grow with the square of the depth.
    """
    item_depth, depth, count = int(first.lstrip().startswith("[")), 0, 0
    builder = ijson.ObjectBuilder()
    events = _events(file, first, lambda: count)
    try:
        for event, value in events:
            depth -= event.startswith("end_")
            if is_in_item := depth >= item_depth:
                builder.event(event, float(value) if isinstance(value, Decimal) else value)
            if (depth := depth + event.startswith("start_")) > MAX_DEPTH:
                raise RequestError(TOO_DEEP)
            if is_in_item and depth == item_depth:
                yield builder.value
                builder, count = ijson.ObjectBuilder(), count + 1
    except RequestError as error:
        raise OptionError(f"{path}, row {count + 1}: {error}") from None
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        raise OptionError(f"{path}, row {count + 1}: not JSON ({first_line(error)}).") from None


def _events(file: TextIO, first: str, num_rows: Callable[[], int]) -> Iterator[tuple[str, Any]]:
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    opening = (first[at : at + CHUNK] for at in range(0, len(first), CHUNK))
    unfinished = 0
    try:
        for chunk in chain(opening, iter(partial(file.read, CHUNK), "")):
            (valid, bad, _), rows_before = chunk.partition(UNDECODABLE), num_rows()
            if valid:
                parser.send(valid.encode())
            yield from events
            events.clear()
            if bad:
                raise RequestError("not UTF-8 text. Save it as UTF-8.")
            unfinished = unfinished + len(chunk) if num_rows() == rows_before else 0
            if unfinished > LONGEST:
                raise RequestError(f"The row has more than {LONGEST:,} characters. Split it.")
        parser.close()
    except ijson.JSONError:
        yield from events  # The rows before the fault give it its number.
        raise
    yield from events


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
