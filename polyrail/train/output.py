"""A run's output folder: its files, the checks before writing to it, and its lock."""

import fcntl
import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from polyrail.errors import OptionError
from polyrail.models.files import ADAPTER_CONFIG, CONFIG
from polyrail.models.loading.hub.files import NESTED_FILES, SMALL_FILES
from polyrail.train.files import flush, write_json
from polyrail.train.settings import NOT_STORED, Settings

SETTINGS, METRICS, PLOT, CHECKPOINTS = "settings.json", "metrics.jsonl", "loss.png", "checkpoints"
SAMPLES = "samples.jsonl"
RESULT = (
    CONFIG,
    ADAPTER_CONFIG,
    "model*.safetensors*",
    "adapter_model.safetensors",
    *SMALL_FILES,
    *NESTED_FILES,
)
"""The configs are deleted first and written last, so a partial result never looks like a model."""


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, or an empty dict if it holds no run."""
    with suppress(OSError, ValueError):
        stored = json.loads((folder / SETTINGS).read_bytes())
        if isinstance(stored, dict) and "keep_checkpoints" in stored:
            return stored
    return {}


class OutputDir:
    """Only rank 0 calls its methods."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.folder = settings, Path(settings.output_dir)
        self._lock: int | None = None

    def check(self) -> None:
        """Refuses an unusable folder. It writes nothing, since a later check may refuse the run."""
        folder, settings = self.folder, self._settings
        if not os.path.lexists(folder):
            return
        if not folder.is_dir():
            raise OptionError(f"{folder} is not a folder. Give an output_dir that is new or empty.")
        if folder.resolve() == Path(settings.model).resolve():
            raise OptionError(f"{folder} is the model's own folder. Give another output_dir.")
        self._acquire_lock()
        if stored_settings(folder):
            is_finished = any((folder / config).exists() for config in RESULT[:2])
            if settings.resume and is_finished and not any(folder.glob(f"{CHECKPOINTS}/step-*")):
                raise OptionError(
                    f"{folder} holds a finished run, and no checkpoint to go on from. "
                    "Give --overwrite to delete it, or another output_dir."
                )
            if not (settings.resume or settings.overwrite):
                raise OptionError(
                    f"{folder} already holds a run. Give --resume to go on with it, "
                    "--overwrite to delete it, or another output_dir."
                )
        elif others := sorted(set(os.listdir(folder)) - {f"{SETTINGS}.partial"}):  # noqa: PTH208
            raise OptionError(
                f"{folder} holds {others[0]}, and no run. Give an output_dir that is new or empty."
            )

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.check()  # another run may have begun while this one loaded
        if self._settings.overwrite:
            self._delete(*RESULT, METRICS, PLOT, SAMPLES)
            if (checkpoints := self.folder / CHECKPOINTS).exists():
                shutil.rmtree(checkpoints)
        stored = {k: v for k, v in asdict(self._settings).items() if k not in NOT_STORED}
        write_json(self.folder / SETTINGS, stored)

    def publish(self, result: Path) -> None:
        """Moves a finished model or adapter into the folder, replacing any earlier one."""
        self._delete(*RESULT)
        for path in sorted(result.iterdir(), key=lambda path: path.name in RESULT[:2]):
            path.replace(self.folder / path.name)
        flush(self.folder)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def _acquire_lock(self) -> None:
        if self._lock is None:
            self._lock = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OptionError(
                    f"Another run is writing to {self.folder}. Wait for it."
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.

    def _delete(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                path.unlink()
