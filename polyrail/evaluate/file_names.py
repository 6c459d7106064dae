"""Tells a file's subject and split from its path, in any of the published layouts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from polyrail.errors import OptionError
from polyrail.evaluate.benchmarks import BENCHMARKS, SPLITS, Benchmark
from polyrail.evaluate.questions import subject_key
from polyrail.rows import SUFFIXES

POOLED = "all"
"""The folder in which the hub's MMLU keeps a second copy of every subject's questions."""

SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
NAMED_SPLIT = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(SPLITS)})")
NOT_A_SUBJECT = re.compile(rf"|data|snapshots|[\d.]+|[0-9a-f]{{16,}}|{'|'.join(SPLITS)}")
"""Parts of a path that name no subject: versions, hashes and the like."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    subject: str
    split: str

    @property
    def source(self) -> Path:
        """The path without its shard number, which is the same for all shards of one table."""
        stem = "" if self.path.stem.isdigit() else SHARD.sub("", self.path.stem)
        return self.path.with_name(stem + self.path.suffix)


def describe(path: Path, benchmark: Benchmark, split: str | None = None) -> DataFile | None:
    """Reads the subject and the split from a path.

    `split` is the default for a path that names no split. Without either, the result is None.
    """
    stem = SHARD.sub("", path.stem.lower())
    if named := NAMED_SPLIT.fullmatch(stem):
        stem, split = named[1] or "", SPLITS[named[2]]
    elif path.suffix != ".json" and not stem.startswith("cache-"):
        # The `datasets` library leaves metadata and cache files in a split's folder.
        split = SPLITS.get(path.parent.name.lower(), split)
    if split is None:
        return None
    names = (name.lower() for name in (stem, *reversed(path.parent.parts)))
    subject = next((name for name in names if not _names_no_subject(name, benchmark)), POOLED)
    return DataFile(path, subject_key(subject), split)


def find_files(root: Path, benchmark: Benchmark, split: str) -> list[DataFile]:
    """Finds the question files under `root`. If `root` is a file, `split` is its default split."""
    root = Path(os.path.normpath(root.expanduser().absolute()))
    if not root.exists():
        raise OptionError(f"{root} does not exist. Give --data-dir a folder or a file.")
    if not root.is_dir():
        paths, assumed = [root], split
    else:
        own = (root / name for name in _folder_names(benchmark))
        paths, assumed = _files_under(next(filter(Path.is_dir, own), root), benchmark), None
    return [file for path in paths if (file := describe(path, benchmark, assumed))]


def _files_under(root: Path, benchmark: Benchmark) -> list[Path]:
    paths, visited = [], set()
    for folder, folders, files in os.walk(root, onerror=_raise, followlinks=True):
        visited.add(Path(folder).resolve())
        folders[:] = sorted(
            name
            for name in folders
            if not _should_skip(name, benchmark) and Path(folder, name).resolve() not in visited
        )
        paths += [Path(folder, name) for name in sorted(files) if not name.startswith((".", "~$"))]
    return [path for path in paths if path.suffix.lower() in SUFFIXES]


def _folder_names(benchmark: Benchmark) -> list[str]:
    """The folder's name in the `datasets` cache, the hub's cache, a git clone and a user's copy."""
    owner, name = benchmark.repository.split("/")
    return [f"{owner}___{name}", f"datasets--{owner}--{name}", name, benchmark.name]


def _names_no_subject(name: str, benchmark: Benchmark) -> bool:
    return bool(NOT_A_SUBJECT.fullmatch(name)) or name in _folder_names(benchmark)


def _should_skip(folder: str, benchmark: Benchmark) -> bool:
    """Whether a folder is hidden, or another data set's."""
    if folder in _folder_names(benchmark):
        return False
    others = (name for other in BENCHMARKS.values() for name in _folder_names(other))
    return folder.startswith((".", "datasets--")) or "___" in folder or folder in others


def _raise(error: OSError) -> None:
    raise error
