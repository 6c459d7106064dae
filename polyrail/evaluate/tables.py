"""Reads the rows of CSV, JSON Lines, Parquet and Arrow files, each with its place in the file."""

import csv
import io
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from polyrail.errors import OptionError, first_line
from polyrail.models.files import LFS_POINTER

logger = logging.getLogger(__name__)

CSV, JSON, COLUMNAR = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow")
SUFFIXES = (*CSV, *JSON, *COLUMNAR)

HEADERLESS = ("question", "a", "b", "c", "d", "answer")
"""The columns of MMLU's original files."""
DELIMITERS = ",;\t|"


class Row(NamedTuple):
    place: str
    cells: dict[str, Any]
    """The row's values by lowercase column name."""


def read_rows(path: Path, legacy_encoding: str) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise OptionError(f"{path} is not a file of questions. Give one of {', '.join(SUFFIXES)}.")
    content = path.read_bytes()
    if content.startswith(LFS_POINTER):
        raise OptionError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in COLUMNAR:
        return _columnar_rows(path, content)
    text = _decoded(path, content, legacy_encoding)
    return _csv_rows(path, text) if suffix in CSV else _json_rows(path, text)


def require_pyarrow(what: object) -> None:
    try:
        import pyarrow  # noqa: F401
    except ImportError as error:
        raise OptionError(
            f"Reading {what} needs pyarrow ({first_line(error)}). "
            "Run `pip install 'polyrail[eval]'`, or give CSV or JSON Lines with --data-dir."
        ) from None


def _decoded(path: Path, content: bytes, legacy_encoding: str) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        text = "\0"
        # UTF-8 with a damaged byte must not be read as something else.
        if _is_mostly_invalid(content):
            with suppress(UnicodeDecodeError):
                text = content.decode(legacy_encoding)
        if "\0" in text:
            raise OptionError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
        logger.warning("%s is not UTF-8, and was read as %s.", path, legacy_encoding)
    return io.StringIO(text, newline=None).read()


def _is_mostly_invalid(content: bytes) -> bool:
    foreign = [letter for letter in content.decode(errors="replace") if not letter.isascii()]
    return 2 * foreign.count("\ufffd") > len(foreign)


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    delimiter, header_line, names = _csv_layout(text)
    for line, cells in _csv_records(path, text, delimiter):
        if line <= header_line or list(map(_column, cells)) == names:  # a repeated header
            continue
        place = f"{path}, line {line}"
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            advice = "Mend the row" if header_line else "Mend the row or add a header"
            raise OptionError(
                f"{place}: expected {len(names)} cells ({', '.join(names)}), and found "
                f"{len(cells)}. {advice}, and quote any cell that holds {delimiter!r}."
            )
        yield Row(place, _named(place, zip(names, cells, strict=False)))


def _csv_layout(text: str) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line (0 if there is none) and the columns' names."""
    fitting = dict.fromkeys(DELIMITERS, 0)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        with suppress(csv.Error):
            for cells in reader:
                names = list(map(_column, cells))
                if _is_header(names):
                    return delimiter, reader.line_num, names
                fitting[delimiter] += len(cells) >= len(HEADERLESS)
                if reader.line_num > 20:
                    break
    return max(fitting, key=fitting.__getitem__), 0, list(HEADERLESS)


def _is_header(names: list[str]) -> bool:
    """Requires several column names, because a question's choices may read "A" or "question"."""
    has_choices = "choices" in names or {"a", "b", "c", "d"}.issubset(names)
    if has_choices and ("question" in names or "answer" in names):
        return True
    return len(names) > 2 and (names[0] == "question" or names[-1] == "answer")


def _csv_records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not (
                line == 1 and _is_excel_delimiter_line(cells)
            ):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise OptionError(f"{path}, line {line}: not CSV ({error}). Check its quotes.") from None


def _is_excel_delimiter_line(cells: list[str]) -> bool:
    """Whether this is the line that tells Excel the delimiter."""
    return cells[0].startswith("sep=") and not any(cells[1:])


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        for number, record in enumerate(_parsed(path, text, 1), 1):
            yield _json_row(f"{path}, row {number}", record)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():  # concatenated files have BOMs inside
            yield _json_row(f"{path}, line {number}", _parsed(path, line, number))


def _parsed(path: Path, text: str, first: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise OptionError(
            f"{path}, line {first + error.lineno - 1}: not JSON ({error.msg}, column "
            f"{error.colno}). Put one whole object on each line."
        ) from None


def _json_row(place: str, record: object) -> Row:
    if not isinstance(record, Mapping):
        raise OptionError(f"{place}: expected an object with a question, not {record!r:.60}.")
    return Row(place, _named(place, record.items()))


def _columnar_rows(path: Path, content: bytes) -> Iterator[Row]:
    require_pyarrow(path)
    import pyarrow
    from pyarrow import ipc, parquet

    source = pyarrow.BufferReader(content)
    try:
        if path.suffix.lower() == ".parquet":
            table = parquet.ParquetFile(source).read(use_threads=False)
        else:
            reader = ipc.open_file if content.startswith(b"ARROW1") else ipc.open_stream
            table = reader(source).read_all()
        records = table.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise OptionError(
            f"{path} is damaged or cut short ({first_line(error)}). Delete it and get it again."
        ) from None
    for number, record in enumerate(records, 1):
        place = f"{path}, row {number}"
        yield Row(place, _named(place, record.items()))


def _named(place: str, cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for spelling, cell in cells:
        if (name := _column(spelling)) and named.setdefault(name, cell) is not cell:
            raise OptionError(f"{place}: two columns are named {name!r}. Remove one.")
    return named


def _column(name: str) -> str:
    return name.removeprefix("\ufeff").strip().lower()
