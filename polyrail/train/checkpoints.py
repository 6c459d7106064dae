"""A run's checkpoints. A folder gets its final name only once it is complete and flushed."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from polyrail.errors import OptionError, first_line
from polyrail.train import tensor_store
from polyrail.train.files import flush, write_json
from polyrail.train.optimizer import Optimizer
from polyrail.train.parallel_context import ParallelContext

FORMAT = 1
STATE = "state.json"
STEP_FOLDER = re.compile(r"step-(\d+)")
UNFINISHED = "unfinished"
"""The folder for a checkpoint that is being written or deleted."""


@dataclass(frozen=True)
class State:
    """The content of a checkpoint's state.json: everything but the tensors."""

    step: int
    began: str
    """When the run started, in ISO 8601 format."""
    identity: dict[str, Any]
    """Settings and checksums that a run must match to resume from this checkpoint."""
    schedule: dict[str, Any]
    position: dict[str, int]


class Checkpoints:
    def __init__(self, folder: Path, ranks: ParallelContext, keep: int) -> None:
        self._folder, self._ranks, self._keep = folder, ranks, keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def last(self) -> State | None:
        if not (steps := self._steps()):
            return None
        path = self.path(steps[-1]) / STATE
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format")) != FORMAT:
                raise OptionError(f"{path} has format {version}, not {FORMAT}. Upgrade Polyrail.")
            return State(**stored)
        except OptionError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise OptionError(
                f"{path} cannot be read ({first_line(error)}). "
                "Delete its folder, to resume from the one before."
            ) from None

    def check(self, state: State, identity: Mapping[str, Any]) -> None:
        for name, ours in identity.items():
            if (theirs := state.identity.get(name)) != ours:
                raise OptionError(
                    f"{self.path(state.step)} is of another run: its {name} was {theirs}, and is "
                    f"now {ours}. Restore that, or give another output_dir."
                )

    def load(self, step: int, optimizer: Optimizer) -> None:
        tensor_store.read(self.path(step), optimizer.tensors())

    def save(self, state: State, optimizer: Optimizer) -> None:
        draft = self._ranks.run_on_main(self.scratch)
        tensor_store.write(draft, optimizer.tensors())

        def publish() -> None:
            write_json(draft / STATE, {"format": FORMAT, **asdict(state)})
            flush(draft.rename(self.path(state.step)).parent)
            for old in self._steps()[: -self._keep]:
                shutil.rmtree(self.path(old).rename(draft))

        self._ranks.run_on_main(publish)

    def scratch(self) -> Path:
        """Returns an empty folder on the same file system, from which a rename is atomic."""
        if (folder := self._folder / UNFINISHED).exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        return folder

    def _steps(self) -> list[int]:
        found = (STEP_FOLDER.fullmatch(path.name) for path in self._folder.glob("*"))
        return sorted(int(match[1]) for match in found if match)
