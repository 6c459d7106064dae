"""The server's log: lines of text or JSON on stderr, written so that no request waits for them."""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import Full, Queue

from polyrail.server.options import ServerOptions

LOGGERS = ("polyrail", "uvicorn", "asyncio")
STDERR = 2
MOST_WAITING_LINES = 10_000
FLUSH_SECONDS = 2


class LineFormatter(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), " ".join(record.getMessage().splitlines())
        fields = getattr(record, "fields", {})
        traceback = self.formatException(record.exc_info) if record.exc_info else None
        if self._is_json:
            line = {"time": time, "level": level, "message": message, **fields}
            return json.dumps(line | ({"traceback": traceback} if traceback else {}))
        if fields:
            return " ".join([time, message, *(f"{name}={one}" for name, one in fields.items())])
        prefix = f"{level}: " if record.levelno >= logging.WARNING else ""
        return "\n".join(filter(None, [prefix + message, traceback]))


class BackgroundWriter(logging.Handler):
    """If stderr is a pipe that nobody reads, lines are dropped and counted, and serving goes on."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._num_dropped = descriptor, 0
        self._lines: Queue[str | None] = Queue(MOST_WAITING_LINES)
        self._thread = threading.Thread(target=self._write_lines, name="polyrail-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if self._num_dropped:
            message = f"{self._num_dropped} lines of this log were dropped, as stderr was not read."
            warning = {"msg": message, "levelno": logging.WARNING, "levelname": "WARNING"}
            line = f"{self.format(logging.makeLogRecord(warning))}\n{line}"
        try:
            self._lines.put_nowait(line)
            self._num_dropped = 0
        except Full:
            self._num_dropped += 1

    def finish(self) -> None:
        with suppress(Full):
            self._lines.put(None, timeout=FLUSH_SECONDS)
            self._thread.join(FLUSH_SECONDS)

    def _write_lines(self) -> None:
        # Not through sys.stderr: a thread that is stuck holding its lock would hang Python's exit.
        while (line := self._lines.get()) is not None:
            unwritten = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while unwritten:
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]


@contextmanager
def server_log(options: ServerOptions) -> Iterator[logging.Handler]:
    """Send every message of the process to the log, until the server has stopped."""
    writer = BackgroundWriter(STDERR)
    writer.setFormatter(LineFormatter(options.log_format == "json"))
    level = logging.getLevelNamesMapping()[options.log_level.upper()]
    loggers = list(map(logging.getLogger, LOGGERS))
    before = [(logger.handlers, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers = [writer]
        logger.setLevel(level if logger.name == "polyrail" else max(level, logging.WARNING))
    try:
        yield writer
    finally:
        for logger, (handlers, its_level) in zip(loggers, before, strict=True):
            logger.handlers = handlers
            logger.setLevel(its_level)
        writer.finish()


def announce(log: logging.Handler, message: str) -> None:
    """Write a line whatever the level, because scripts wait for it."""
    log.handle(
        logging.makeLogRecord({"msg": message, "levelno": logging.INFO, "levelname": "INFO"})
    )
