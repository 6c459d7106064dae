"""A job's output: one record for each row, in the input's order.

Because of that order, resuming needs no other state: each complete line is a finished row.
"""

import fcntl
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal

from polyrail.cli.jobs.rows import Row
from polyrail.cli.terminal import json_line
from polyrail.errors import OptionError

logger = logging.getLogger(__name__)

IfPresent = Literal["refuse", "resume", "overwrite"]


@dataclass
class Results:
    file: BinaryIO
    keep: int | None = None
    """How many bytes of the existing file to keep. The first write truncates it to this size."""
    rows: int = 0
    truncated: int = 0
    failed: int = 0
    first_failure: str = ""

    def write(self, row: Row, outcome: Mapping[str, Any]) -> None:
        if self.keep is not None:
            self.file.truncate(self.keep)
            self.keep = None
        record = {**_label(row), **outcome}
        self.file.write(json_line(record))
        self.file.flush()
        self._count(record)

    def skip_done(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Checks each record in the file against its row, and returns the rows that are left."""
        self.file.seek(0)
        self.keep = 0
        for line in self.file:
            row = next(rows, None)
            if row is None:
                raise self._cannot_resume("has no row in the input")
            label = json_line(_label(row)).removesuffix(b"}\n")
            # A crash may cut the last line anywhere, and a power cut may pad it with zeros.
            if not label.startswith(line[: len(label)].rstrip(b"\0")):
                raise self._cannot_resume(f"is not the result of line {row.line} of the input")
            if not line.endswith(b"\n"):
                return chain([row], rows)
            try:
                self._count(json.loads(line))
            except ValueError:
                raise self._cannot_resume("is damaged") from None
            self.keep += len(line)
        return rows

    def _count(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        self.truncated += bool(record.get("truncated"))
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"

    def _cannot_resume(self, complaint: str) -> OptionError:
        return OptionError(
            f"Cannot resume: line {self.rows + 1} of {self.file.name} {complaint}. "
            "Give the input that it was made from, or start again with --overwrite."
        )


@contextmanager
def open_results(path: Path | None, source: Path, if_present: IfPresent) -> Iterator[Results]:
    """Opens and locks the output file. Its content stays as it is until the first write."""
    if path is not None and (path.is_file() or not path.exists()):
        if path.exists() and path.samefile(source):
            raise OptionError(f"{path} is the input file. Choose another --output-file.")
        with path.open("a+b") as file:
            _lock(file)
            if if_present == "refuse" and path.stat().st_size:
                raise OptionError(
                    f"{path} exists. Continue it with --resume, or replace it with --overwrite."
                )
            yield Results(file, keep=0)
            os.fsync(file.fileno())
    elif if_present == "resume":
        raise OptionError(f"--resume needs a regular file to read back, and {path} is not one.")
    elif path is None:
        yield Results(sys.stdout.buffer)
    else:
        with path.open("ab") as stream:
            yield Results(stream)


def _label(row: Row) -> dict[str, object]:
    return {"id": row.id, "line": row.line, "checksum": row.checksum}


def _lock(file: BinaryIO) -> None:
    """The OS releases the lock when the process ends, so a killed job leaves no stale lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OptionError(
            f"Another job is writing {file.name}. Wait for it, or choose another --output-file."
        ) from None
    except OSError as error:  # some network file systems have no locks
        logger.warning("Cannot lock %s (%s). Run only one job on it.", file.name, error.strerror)
