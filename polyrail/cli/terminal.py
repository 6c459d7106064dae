"""Prints results to stdout and everything else to stderr, without interpreting Rich markup."""

import io
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from polyrail.errors import OptionError

SECONDS_BETWEEN_LOGGED_PROGRESS = 30


def show(text: str, end: str = "\n") -> None:
    print(text, end=end, flush=True)


def note(message: str) -> None:
    """Prints a message to stderr, with its lines joined into one."""
    print(" ".join(message.splitlines()), file=sys.stderr, flush=True)


def json_line(record: object) -> bytes:
    # UTF-8 cannot encode a lone surrogate. Python's backslash escape for one is valid JSON.
    return (
        json.dumps(record, ensure_ascii=False, default=str).encode(errors="backslashreplace")
        + b"\n"
    )


def show_json(record: object) -> None:
    binary_stdout().write(json_line(record))
    binary_stdout().flush()


def binary_stdout() -> BinaryIO:
    if sys.stdout is None:
        raise OptionError("stdout is closed, so the results have nowhere to go. Redirect it.")
    return sys.stdout.buffer


def show_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: bool = False
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # Wrap only on a terminal. A file or a pipe has no width.
    console = Console(markup=False, emoji=False, width=None if binary_stdout().isatty() else 1000)
    show(title)
    console.print(table)


@contextmanager
def progress(
    what: str, total: int | None, done: int = 0, hidden: bool = False
) -> Iterator[Callable[..., None]]:
    """Shows a progress bar, and yields a function to call after each item, with an optional remark.

    When no bar is shown, as when stderr is a log file, a line is printed now and then instead.
    """
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        disable=hidden or not console.is_terminal,
        refresh_per_second=2,
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task(what, total=total, completed=done)
        logged = time.monotonic()

        def advance(remark: str = "") -> None:
            nonlocal done, logged
            done += 1
            bar.update(task, completed=done, description=f"{what} {remark}".rstrip())
            if bar.disable and time.monotonic() - logged >= SECONDS_BETWEEN_LOGGED_PROGRESS:
                note(f"{what}: {done}/{total or '?'} {remark}".rstrip())
                logged = time.monotonic()

        yield advance


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_progress = record.levelno < logging.WARNING
        note(("" if is_progress else f"{record.levelname.lower()}: ") + record.getMessage())


@contextmanager
def standard_streams() -> Iterator[None]:
    """Prints the engine's messages, and keeps encoding errors on stdin and stdout from raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        # Invalid bytes then fail only one chat turn, which the engine refuses, and not the command.
        sys.stdin.reconfigure(errors="surrogateescape")
    logger, handler = logging.getLogger("polyrail"), _Messages(logging.INFO)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
