"""Reads a text file a line at a time, in any of the common Unicode encodings."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from polyrail.errors import OptionError

LONGEST = 10_000_000
"""The most characters kept of a line, so that a file with no line breaks cannot fill memory."""

UNDECODABLE = "\udcff"
"""Replaces invalid bytes. Unlike U+FFFD, it cannot come from a valid file."""

NOT_TEXT = {
    b"\x1f\x8b": "a gzip file. Unpack it first",
    b"\x28\xb5\x2f\xfd": "a zstd file. Unpack it first",
    b"PK\x03\x04": "a zip or Excel file. Unpack it, or save it as CSV",
    b"PAR1\x15": "Parquet. Give it a name that ends in .parquet",
}


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """By default, opens UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    file = path.open("rb")
    start = file.peek()
    for magic, kind in NOT_TEXT.items():
        if start.startswith(magic):
            file.close()
            raise OptionError(f"{path} is not text: it is {kind}.")
    codecs.register_error("polyrail.mark", _mark)
    return io.TextIOWrapper(
        file, encoding or json.detect_encoding(start[:4]), errors="polyrail.mark"
    )


def read_whole(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if UNDECODABLE in text:
        raise OptionError(f"{path} has invalid bytes. Save it as UTF-8.")
    return text


def raw_lines(file: TextIO) -> Iterator[str]:
    """A line of more than `LONGEST` characters comes in pieces."""
    return iter(partial(file.readline, LONGEST + 1), "")


def read_lines(file: TextIO, first_number: int, first: str) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines that are not blank, each cut to `LONGEST` + 1 characters.

    `first` has already been read from the file.
    """
    lines = chain([first], raw_lines(file))
    for number, line in enumerate(lines, first_number):
        if len(line) > LONGEST and not line.endswith("\n"):
            while (rest := file.readline(LONGEST)) and not rest.endswith("\n"):
                pass
            yield number, line
            continue
        # Concatenated files have byte-order marks in the middle.
        text = line.removeprefix("\ufeff").removesuffix("\n")
        if text.strip():
            yield number, text


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end
