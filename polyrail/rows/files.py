"""Opens a data file in the format that its name or its first line gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from polyrail.errors import OptionError
from polyrail.models.files import LFS_POINTER
from polyrail.rows import columnar, formats, tables
from polyrail.rows.columns import Columns, Row
from polyrail.text.lines import LONGEST, UNDECODABLE, open_text, raw_lines, read_lines

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, *tables.SUFFIXES, *columnar.SUFFIXES)
"""The suffixes of files that have columns."""
PIECE = 1 << 20
"""The characters of plain text to read at a time."""


class RowFile:
    """A file's rows, which are read as they are needed, and only once."""

    def __init__(self, path: Path, columns: Columns, rows: Iterator[Row]) -> None:
        self.path, self._columns, self._rows = path, columns, rows

    def __iter__(self) -> Iterator[Row]:
        unseen = {ours: theirs for ours, theirs in self._columns.renamed.items() if theirs}
        for row in self._rows:
            for name in unseen.keys() & row.cells.keys():
                del unseen[name]
            yield row
        if unseen:
            name = next(iter(unseen.values()))
            raise OptionError(f"{self.path} has no column {name!r}. Check --columns.")


class PlainText(RowFile):
    """Can be read as a row for each line, or as `pieces` of one text."""

    def __init__(self, path: Path, columns: Columns, file: TextIO, number: int, first: str) -> None:
        lines = read_lines(file, number, first)
        super().__init__(path, columns, formats.plain_rows(path, lines, columns))
        self._file, self._number, self._first = file, number, first

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Yields the text with its blank lines, in pieces of whole lines, and where each starts."""
        number, piece = self._number, self._first
        if 0 < len(piece) <= LONGEST:
            piece = piece.removesuffix("\n") + "\n"
        while piece:
            before, bad, _ = piece.partition(UNDECODABLE)
            if bad:
                line = number + before.count("\n")
                raise OptionError(f"{self.path}, line {line}: not UTF-8 text. Save it as UTF-8.")
            yield number, piece
            number += piece.count("\n")
            piece = self._file.read(PIECE) + self._file.readline(PIECE)


@contextmanager
def open_rows(
    path: Path, columns: Columns, encoding: str | None = None, may_be_plain: bool = True
) -> Iterator[RowFile]:
    """The path may be a pipe, unless the format is Parquet or Arrow."""
    suffix = path.suffix.lower()
    if suffix in columnar.SUFFIXES:
        with path.open("rb") as binary:
            _refuse_pointer(path, binary.peek())
            yield RowFile(path, columns, columnar.rows(path, binary, columns))
        return
    with open_text(path, encoding) as file:
        number, first = _first_line(file)
        start, may_be_json = first.lstrip()[:200], suffix != ".txt" or not may_be_plain
        _refuse_pointer(path, start.encode(errors="replace"))
        if suffix in tables.SUFFIXES:
            rows = tables.rows(path, chain([first], raw_lines(file)), number, columns)
        elif may_be_json and formats.is_json_document(start, suffix):
            rows = formats.json_document_rows(path, file, first, columns)
        elif not may_be_plain or suffix in JSON_SUFFIXES or (may_be_json and start[:1] == "{"):
            rows = formats.json_line_rows(path, read_lines(file, number, first), columns)
        else:
            yield PlainText(path, columns, file, number, first)
            return
        yield RowFile(path, columns, rows)


def _first_line(file: TextIO) -> tuple[int, str]:
    lines = enumerate((line.removeprefix("\ufeff") for line in raw_lines(file)), 1)
    return next((one for one in lines if one[1].strip()), (1, ""))


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise OptionError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
