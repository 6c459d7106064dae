"""Rows of Parquet and Arrow files."""

import math
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from polyrail.errors import OptionError, first_line
from polyrail.rows.columns import Columns, Row
from polyrail.rows.formats import record_row

SUFFIXES = (".parquet", ".arrow")
ROWS_AT_ONCE = 256
BUFFER = 1 << 20


def require_pyarrow(what: object) -> None:
    try:
        import pyarrow  # noqa: F401
    except ImportError as error:
        raise OptionError(
            f"Reading {what} needs pyarrow ({first_line(error)}). "
            "Run `pip install 'polyrail[eval]'`, or give the data as CSV or JSON Lines."
        ) from None


def rows(path: Path, file: BufferedReader, columns: Columns) -> Iterator[Row]:
    require_pyarrow(path)
    for number, record in enumerate(_records(path, file), 1):
        yield record_row(path, number, {name: _plain(x) for name, x in record.items()}, columns)


def _records(path: Path, file: BufferedReader) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        if path.suffix.lower() == ".parquet":
            reader = parquet.ParquetFile(file, buffer_size=BUFFER, pre_buffer=False)
            batches = reader.iter_batches(ROWS_AT_ONCE, use_threads=False)
        elif file.peek().startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield from batch.slice(start, ROWS_AT_ONCE).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise OptionError(
            f"{path} is damaged or cut short ({first_line(error)}). Delete it and get it again."
        ) from None


def _plain(value: Any) -> Any:
    """A column has one type, so each object in it is padded with nulls for the others' keys."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items() if one is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value
