"""Keeps what Polyrail has found out about a device on disk, so that a later start need not."""

import fcntl
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "POLYRAIL_KERNEL_CACHE"
ATTEMPTS = "attempts"

Record = dict[str, Any]


def cache_folder() -> Path:
    """Holds compiled kernels, the verdicts of checks and the choices of tuning."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(CACHE_VARIABLE) or f"{caches}/polyrail/kernels"
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path's raises with no home)


class DeviceStore:
    """Records by kind and key, for one combination of card, driver and software.

    Each record is a file of its own, so ranks that start together never overwrite each other's.
    """

    def __init__(self, identity: Mapping[str, str]) -> None:
        self.folder = cache_folder() / "devices" / _digest(json.dumps(identity, sort_keys=True))
        self._records: dict[tuple[str, str], Record] = {}

    def get(self, kind: str, key: str) -> Record | None:
        if (kind, key) not in self._records and (record := _read(self._path(kind, key))):
            self._records[kind, key] = record
        return self._records.get((kind, key))

    def put(self, kind: str, key: str, record: Record) -> None:
        self._records[kind, key], path = record, self._path(kind, key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(record))
            draft.replace(path)
        except OSError as error:
            warn_unwritable(cache_folder(), error.strerror)

    def all(self, kind: str) -> list[Record]:
        return list(filter(None, map(_read, _files(self.folder / kind, "*.json"))))

    @contextmanager
    def attempting(self, key: str) -> Iterator[None]:
        """Leaves a trace for `was_fatal` if the process dies in the block, as on a fault on ROCm.

        The trace is a file that stays locked for as long as its process lives.
        """
        folder, unique = self.folder / ATTEMPTS, uuid.uuid4().hex
        with ExitStack() as stack:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((folder / unique).open("w")), fcntl.LOCK_EX)
                stack.callback((folder / unique).rename(folder / f"{_digest(key)}.{unique}").unlink)
            yield

    def was_fatal(self, key: str) -> bool:
        for path in _files(self.folder / ATTEMPTS, f"{_digest(key)}.*"):
            with suppress(OSError), path.open() as trace:
                fcntl.flock(trace, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if path.exists():  # or the attempt has just ended well
                    return True
        return False

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{_digest(key)}.json"


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:  # as under another user's home
        return []


def _read(path: Path) -> Record | None:
    """A damaged record counts as missing, so it is found out again."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def warn_unwritable(folder: Path, cause: str | None) -> None:
    logger.warning(
        "Cannot write to %s (%s), so every start will prepare and tune the kernels again. "
        "Set %s to a writable folder.",
        folder,
        cause,
        CACHE_VARIABLE,
    )
