"""Reads a text file a line at a time, in any of the common Unicode encodings."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from polyrail.errors import OptionError, RequestError

LONGEST = 10_000_000
"""The most characters kept of a line, so that a file with no line breaks cannot fill memory."""

UNDECODABLE = "\udcff"
"""Replaces invalid bytes. Unlike U+FFFD, it cannot come from a valid file."""

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
NOT_TEXT = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip or Excel",
    b"PAR1\x15": "Parquet",
}


def open_text(path: Path) -> TextIO:
    """Opens UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. The path may be a pipe."""
    file = path.open("rb")
    start = file.peek()
    for magic, kind in NOT_TEXT.items():
        if start.startswith(magic):
            file.close()
            raise OptionError(f"{path} is a {kind} file. Give plain text or JSON Lines.")
    codecs.register_error("polyrail.mark", _mark)
    return io.TextIOWrapper(file, json.detect_encoding(start[:4]), errors="polyrail.mark")


def read_whole(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if UNDECODABLE in text:
        raise OptionError(f"{path} has invalid bytes. Save it as UTF-8.")
    return text


def read_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that are not blank, each cut to `LONGEST` + 1 characters."""
    for number, line in enumerate(iter(partial(file.readline, LONGEST + 1), ""), 1):
        if len(line) > LONGEST and not line.endswith("\n"):
            while (rest := file.readline(LONGEST)) and not rest.endswith("\n"):
                pass
            yield number, line
            continue
        # Concatenated files have byte-order marks in the middle.
        text = line.removeprefix("\ufeff").removesuffix("\n")
        if text.strip():
            yield number, text


def is_json_lines(path: Path, first: str) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return False
    if first == "[" or (suffix == ".json" and (first == "{" or first.startswith("["))):
        raise OptionError(
            f"{path} is one JSON document. Put one row on each line, as `jq -c '.[]'` does."
        )
    return suffix in JSON_SUFFIXES or first.startswith("{")


def parsed(text: str, example: str = '{"prompt": "Hello"}') -> dict[str, Any]:
    try:
        # Spreadsheet exports write NaN for an empty cell, and leave tabs unescaped.
        record = json.loads(text, strict=False, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise RequestError(f"The line is not JSON ({error.msg}: column {error.colno}).") from None
    except (ValueError, RecursionError):
        raise RequestError("The line's JSON is nested too deeply or has a huge number.") from None
    if not isinstance(record, dict):
        raise RequestError(f"The line must be a JSON object, such as {example}.")
    return record


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end
