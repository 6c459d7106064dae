"""Tells a file's subject and split from its path, in any of the published layouts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from polyrail.errors import OptionError
from polyrail.evaluate.benchmarks import BENCHMARKS, SPLITS, Benchmark
from polyrail.evaluate.questions import subject_key
from polyrail.evaluate.tables import SUFFIXES

POOLED = "all"
"""The folder in which the hub's MMLU holds every subject once more."""

SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
NAMED_SPLIT = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(SPLITS)})")
FILLER = re.compile(rf"|data|snapshots|[\d.]+|[0-9a-f]{{16,}}|{'|'.join(SPLITS)}")
"""Parts of a path that name no subject: versions, hashes and the like."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    subject: str
    split: str

    @property
    def source(self) -> Path:
        """What the shards of one table have in common."""
        stem = "" if self.path.stem.isdigit() else SHARD.sub("", self.path.stem)
        return self.path.with_name(stem + self.path.suffix)


def describe(path: Path, benchmark: Benchmark, split: str | None = None) -> DataFile | None:
    """None if the path names no split, and `split` gives none to assume."""
    stem = SHARD.sub("", path.stem.lower())
    if named := NAMED_SPLIT.fullmatch(stem):
        stem, split = named[1] or "", SPLITS[named[2]]
    elif path.suffix != ".json" and not stem.startswith("cache-"):  # `datasets` leaves both about
        split = SPLITS.get(path.parent.name.lower(), split)
    if split is None:
        return None
    names = (name.lower() for name in (stem, *reversed(path.parent.parts)))
    subject = next((name for name in names if not _is_filler(name, benchmark)), POOLED)
    return DataFile(path, subject_key(subject), split)


def find_files(root: Path, benchmark: Benchmark, split: str) -> list[DataFile]:
    """The files of questions below a folder. A single file is of `split` unless it names one."""
    root = Path(os.path.normpath(root.expanduser().absolute()))
    if not root.exists():
        raise OptionError(f"{root} does not exist. Give --data-dir a folder or a file.")
    if not root.is_dir():
        paths, assumed = [root], split
    else:
        own = (root / name for name in _folder_names(benchmark))
        paths, assumed = _below(next(filter(Path.is_dir, own), root), benchmark), None
    return [file for path in paths if (file := describe(path, benchmark, assumed))]


def _below(root: Path, benchmark: Benchmark) -> list[Path]:
    paths, visited = [], set()
    for folder, folders, files in os.walk(root, onerror=_raise, followlinks=True):
        visited.add(Path(folder).resolve())
        folders[:] = sorted(
            name
            for name in folders
            if not _is_foreign(name, benchmark) and Path(folder, name).resolve() not in visited
        )
        paths += [Path(folder, name) for name in sorted(files) if not name.startswith((".", "~$"))]
    return [path for path in paths if path.suffix.lower() in SUFFIXES]


def _folder_names(benchmark: Benchmark) -> list[str]:
    """What the two caches, a clone and a user call the benchmark's folder."""
    owner, name = benchmark.repository.split("/")
    return [f"{owner}___{name}", f"datasets--{owner}--{name}", name, benchmark.name]


def _is_filler(name: str, benchmark: Benchmark) -> bool:
    return bool(FILLER.fullmatch(name)) or name in _folder_names(benchmark)


def _is_foreign(folder: str, benchmark: Benchmark) -> bool:
    """Whether a folder is hidden, or another data set's."""
    if folder in _folder_names(benchmark):
        return False
    others = (name for other in BENCHMARKS.values() for name in _folder_names(other))
    return folder.startswith((".", "datasets--")) or "___" in folder or folder in others


def _raise(error: OSError) -> None:
    raise error
