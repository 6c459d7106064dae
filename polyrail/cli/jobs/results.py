"""A job's output: one record for each row, in the input's order.

Because of that order, resuming needs no other state: each complete line is a finished row.
The first record also has the job's settings.
"""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal

from polyrail.cli.jobs.rows import JobRow
from polyrail.cli.jobs.settings import Settings, first_difference
from polyrail.cli.terminal import binary_stdout, json_line
from polyrail.errors import OptionError

logger = logging.getLogger(__name__)

IfPresent = Literal["refuse", "resume", "overwrite"]


@dataclass
class Results:
    file: BinaryIO
    settings: Settings
    keep: int | None = None
    """How many bytes of the existing file to keep. The first write truncates it to this size."""
    rows: int = 0
    truncated: int = 0
    failed: int = 0
    first_failure: str = ""
    has_recorded_settings: bool = False

    def write(self, row: JobRow, outcome: Mapping[str, Any]) -> None:
        if self.keep is not None:
            self.file.truncate(self.keep)
            self.keep = None
        record = {**row.label, **outcome}
        if not self.has_recorded_settings:
            record["settings"] = self.settings
        self.file.write(json_line(record))
        self.file.flush()
        self._count(record)

    def skip_done(self, rows: Iterator[JobRow]) -> Iterator[JobRow]:
        """Checks each record in the file against its row, and returns the rows that are left."""
        self.file.seek(0)
        self.keep = 0
        for line in self.file:
            row = next(rows, None)
            if row is None:
                raise self._cannot_resume("has no row in the input")
            if not line.endswith(b"\n"):
                # A crash may cut the last line anywhere, and a power cut may pad it with zeros.
                label = json_line(row.label).removesuffix(b"}\n")
                if self.rows or label.startswith(line[: len(label)].rstrip(b"\0")):
                    return chain([row], rows)
            record = self._record_of(row, line)
            if change := first_difference(record.get("settings", self.settings), self.settings):
                raise OptionError(
                    f"Cannot resume {self.file.name}: {change}. Give the job's own model and "
                    "flags, or start again with --overwrite."
                )
            self._count(record)
            self.keep += len(line)
        return rows

    def _record_of(self, row: JobRow, line: bytes) -> dict[str, Any]:
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError):
            raise self._cannot_resume("is damaged") from None
        if any(record.get(key) != row.label[key] for key in ("line", "checksum")):
            raise self._cannot_resume(
                f"is not the result of {row.row.unit} {row.row.number} of the input"
            )
        return record

    def _count(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        self.truncated += bool(record.get("truncated"))
        self.has_recorded_settings |= "settings" in record
        if error := record.get("error"):
            self.failed += 1
            message = error["message"] if isinstance(error, dict) else error
            self.first_failure = self.first_failure or f"line {record['line']}: {message}"

    def _cannot_resume(self, complaint: str) -> OptionError:
        return OptionError(
            f"Cannot resume: line {self.rows + 1} of {self.file.name} {complaint}. "
            "Give the input that it was made from, or start again with --overwrite."
        )


@contextmanager
def open_results(
    path: Path | None, source: Path, if_present: IfPresent, settings: Settings
) -> Iterator[Results]:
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
            yield Results(file, settings, keep=0)
            os.fsync(file.fileno())
    elif if_present == "resume":
        raise OptionError(f"--resume needs a regular file to read back, and {path} is not one.")
    elif path is None:
        yield Results(binary_stdout(), settings)
    else:
        with path.open("ab") as stream:
            yield Results(stream, settings)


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
