"""Rows of CSV and TSV, as spreadsheets save them."""

import csv
import logging
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from polyrail.errors import OptionError, RequestError
from polyrail.rows.columns import Columns, Row, folded, messages_or_text
from polyrail.rows.formats import filled
from polyrail.text.lines import LONGEST

logger = logging.getLogger(__name__)

SUFFIXES = {".csv": ",", ".tsv": "\t"}
"""Each with the separator of a file that shows none, because it has one column."""
SEPARATORS = ",;\t|"
IN_HEADERS = "\t;|,"
"""The separators by preference. A column's name is likelier to have a comma than the others."""
LINES_TO_SEARCH = 20
"""The header is among this many first lines. A title may stand above it."""
SAMPLE = 4096
"""The characters that `csv.Sniffer` is shown. Its time grows with their square."""


class Dialect(NamedTuple):
    delimiter: str
    skipinitialspace: bool = False


def rows(path: Path, lines: Iterator[str], first_number: int, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST))
    opening = list(islice(lines, LINES_TO_SEARCH))
    if not any(opening):
        return
    dialect, header, skipped = _layout(path, opening, columns)

    def named(cells: list[str]) -> dict[str, Any]:
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise RequestError(
                f"Expected {len(header)} cells ({', '.join(header):.200}), and found {len(cells)}. "
                f"Mend the row{'' if skipped else ' or add a header'}, and quote any cell that "
                f"holds {dialect.delimiter!r}."
            )
        pairs = enumerate(zip(header, cells, strict=False), 1)
        return columns.named(
            (name or f"column {at}", messages_or_text(cell) or None) for at, (name, cell) in pairs
        )

    body = chain(opening[skipped:], lines)
    for number, cells in _records(path, body, first_number + skipped, dialect):
        # Files that were joined repeat their header. With one column, it could be a row.
        if len(header) == 1 or list(map(folded, cells)) != list(map(folded, header)):
            yield filled(Row(path, "line", number, "\x1f".join(cells)), partial(named, cells))


def _layout(path: Path, opening: list[str], columns: Columns) -> tuple[Dialect, list[str], int]:
    """The dialect, the columns' names, and the number of lines before the first row."""
    dialects = [_dialect(path, line, IN_HEADERS) for line in opening]
    pairs = zip(opening, dialects, strict=True)
    records = [next(csv.reader([line[:LONGEST]], **one._asdict()), []) for line, one in pairs]
    counts = list(map(columns.count_in_header, records))
    if most := max(counts):
        cells = records[at := counts.index(most)]
        titles = (one.strip(f"{SEPARATORS} \n") for one in opening[:at])
        for title in (one for one in titles if one not in ("", "sep=")):
            _warn_of_title(path, title[:60])
        while not cells[-1].strip():
            cells.pop()
        return dialects[at], [cell.strip() for cell in cells], at + 1
    if columns.without_header:
        skipped = opening[0].startswith("sep=")  # Excel's way to state the separator
        return _dialect(path, "".join(opening[skipped:])), list(columns.without_header), skipped
    wanted = next(filter(None, columns.renamed.values()), columns.known[0])
    raise OptionError(
        f"{path} has no header with a column such as {wanted!r}. It starts with "
        f"{opening[0].strip()[:60]!r}. Add a header, or name the columns with --columns."
    )


@cache  # A batch job reads its file twice.
def _warn_of_title(path: Path, title: str) -> None:
    logger.warning("%s: %r is above the header, and is not a row.", path, title)


def _dialect(path: Path, sample: str, preferred: str = SEPARATORS) -> Dialect:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(preferred)
    try:
        found = sniffer.sniff(sample[:SAMPLE], SEPARATORS)
    except csv.Error:
        return Dialect(SUFFIXES[path.suffix.lower()])
    return Dialect(found.delimiter, found.skipinitialspace)


def _records(
    path: Path, lines: Iterable[str], first_number: int, dialect: Dialect
) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    held = 0

    def bounded() -> Iterator[str]:
        nonlocal held
        for line in lines:
            if (held := held + len(line)) > LONGEST:
                raise csv.Error(f"the row has more than {LONGEST:,} characters")
            yield line.removeprefix("\ufeff")

    reader, number = csv.reader(bounded(), strict=True, **dialect._asdict()), first_number
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number, held = first_number + reader.line_num, 0
    except csv.Error as error:
        raise OptionError(f"{path}, line {number}: not CSV ({error}). Check its quotes.") from None
