"""Writes a checkpoint atomically: its folder ends up with all of it or none of it."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from polyrail.errors import OptionError, first_line
from polyrail.interrupts import deferred_interrupt
from polyrail.models.checkpoints.checkpoint import INDEX, WEIGHTS
from polyrail.models.files import CONFIG, CONFIGS, list_folder, reading
from polyrail.models.loading.hub.files import NESTED_FILES, small_files

SHARD_BYTES = 10**9
"""The size of a safetensors file. Its tensors stay in memory until it is full."""
COMPANIONS = ("*.py", "LICENSE*", "NOTICE*")
"""Polyrail needs none of these, but other programs and the model's licence may."""


def check_vacant(target: Path, but_for: Path | None = None) -> None:
    if target.is_dir():
        if others := sorted(path.name for path in target.iterdir() if path != but_for):
            raise OptionError(
                f"{target} already holds {others[0]}. Give a folder that is new or empty."
            )
    elif os.path.lexists(target):
        raise OptionError(f"{target} is not a folder. Give a folder that is new or empty.")


@contextmanager
def staged_folder(target: Path, expected_bytes: int) -> Iterator["StagedFolder"]:
    """Yields a temporary folder that becomes `target` on success, and is removed on failure."""
    check_vacant(target)
    # A folder that exists may be a mount point, which no other can be renamed over.
    home = target if target.is_dir() else target.parent
    folder = home / f"{target.name}.partial-{secrets.token_hex(4)}"
    try:
        with writing(target):
            folder.mkdir(parents=True)
            free = shutil.disk_usage(folder).free
        if free < expected_bytes:
            raise OptionError(
                f"The checkpoint will take {expected_bytes / 1e9:.3g} GB, and the disk of {target} "
                f"has {free / 1e9:.3g} GB free. Make room, or give another folder."
            )
        yield (staged := StagedFolder(folder, target))
        staged.close()
    except BaseException:
        with deferred_interrupt():
            shutil.rmtree(folder, ignore_errors=True)
        raise
    with deferred_interrupt():
        _publish(folder, target)


class StagedFolder:
    def __init__(self, folder: Path, target: Path) -> None:
        self._folder, self._target = folder, target
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._shards: list[list[str]] = []
        self.bytes = 0
        """The total size of the tensors added so far."""

    def add(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            if self._waiting and self._waiting_bytes + tensor.nbytes > SHARD_BYTES:
                self._flush()
            # A copy, since safetensors takes neither views nor tensors that share memory.
            self._waiting[name] = tensor.clone(memory_format=torch.contiguous_format)
            self._waiting_bytes += tensor.nbytes
            self.bytes += tensor.nbytes

    def describe(self, original: Path, config: Mapping[str, Any]) -> None:
        """Adds the config, and the original's tokenizer and other small files."""
        names = small_files(str(original), list_folder(original))
        others = (path for one in (*NESTED_FILES, *COMPANIONS) for path in original.glob(one))
        names += [str(path.relative_to(original)) for path in others if path.is_file()]
        for name in set(names).difference(CONFIGS):
            with reading(original / name):
                content = (original / name).read_bytes()
            with writing(self._target):
                (self._folder / name).parent.mkdir(exist_ok=True)
                (self._folder / name).write_bytes(content)
        self._write_json(CONFIG, config)

    def close(self) -> None:
        self._flush()
        count = len(self._shards)
        places: dict[str, str] = {}
        with writing(self._target):
            for index, names in enumerate(self._shards, 1):
                file = WEIGHTS if count == 1 else f"model-{index:05}-of-{count:05}.safetensors"
                (self._folder / str(index)).rename(self._folder / file)
                # safetensors makes files that only their owner can read.
                shutil.copymode(self._folder / CONFIG, self._folder / file)
                places |= dict.fromkeys(names, file)
            if count > 1:
                self._write_json(
                    INDEX, {"metadata": {"total_size": self.bytes}, "weight_map": places}
                )
            for path in filter(Path.is_file, self._folder.rglob("*")):
                with path.open("rb+") as written:
                    os.fsync(written.fileno())

    def _flush(self) -> None:
        self._shards.append(list(self._waiting))
        with writing(self._target):
            save_file(self._waiting, self._folder / str(len(self._shards)), {"format": "pt"})
        self._waiting, self._waiting_bytes = {}, 0

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        with writing(self._target):
            (self._folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _publish(folder: Path, target: Path) -> None:
    try:
        check_vacant(target, but_for=folder)
        if folder.parent != target:
            folder.rename(target)
            return
        # The config goes last: without it, nothing takes the folder for a model.
        for path in sorted(folder.iterdir(), key=lambda path: path.name == CONFIG):
            path.rename(target / path.name)
        folder.rmdir()
    except (OSError, OptionError) as error:
        raise OptionError(
            f"{target} changed while the model was made, and cannot take it now. "
            f"The finished checkpoint is in {folder}: move it where you want it."
        ) from error


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise OptionError(
            f"{target} cannot be written ({cause}). Make room, or give another folder."
        ) from error
