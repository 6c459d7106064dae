"""Downloads the Parquet files that a benchmark run needs, from Hugging Face or a mirror."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from polyrail.errors import ModelError, OptionError
from polyrail.evaluate.benchmarks import Benchmark
from polyrail.evaluate.file_names import POOLED, DataFile, describe
from polyrail.evaluate.questions import check_subjects
from polyrail.models.loading.hub.huggingface import HuggingFace
from polyrail.models.loading.hub.transfer import download, list_files, update_ref
from polyrail.rows.columnar import require_pyarrow


class DataSet(HuggingFace):
    alternatives = "set HF_ENDPOINT to a mirror"
    repo_type = "dataset"

    def cached_folder(self) -> Path | None:
        # A data set has no config by which to find its folder, so ask for a snapshot of no files.
        try:
            folder = self._client.snapshot_download(
                self.name, local_files_only=True, allow_patterns=[], **self._where
            )
        except OSError:
            return None
        return Path(folder)


def fetch_files(
    benchmark: Benchmark, subjects: Sequence[str] | None, splits: Collection[str]
) -> list[DataFile]:
    """Returns the latest files, or the cached ones if the hub does not answer.

    `subjects` is None for every subject.
    """
    require_pyarrow(f"{benchmark.repository} from the hub")
    repository = DataSet(benchmark.repository)
    cached = _cached(repository, benchmark, subjects, splits)
    try:
        try:
            listing = list_files(repository, has_cached_copy=bool(cached))
        except ModelError:
            if not cached:
                raise
            return cached
        return _download(repository, listing, benchmark, subjects, splits)
    except ModelError as error:
        raise OptionError(f"{error} --data-dir takes a local copy of the data set.") from error


def _download(
    repository: DataSet,
    listing: list[str],
    benchmark: Benchmark,
    subjects: Sequence[str] | None,
    splits: Collection[str],
) -> list[DataFile]:
    offered = _per_subject([Path(name) for name in sorted(listing)], benchmark)
    if not offered:
        raise ModelError(f"{repository.name!r} on {repository.address} has no Parquet files.")
    check_subjects(subjects or (), {file.subject for file in offered}, repository.name)
    if not (files := _wanted(offered, subjects, splits)):
        return []
    names = [file.path.as_posix() for file in files]
    download(repository, names)
    update_ref(repository, names[0])
    folder = repository.folder_of(names[0])
    return [replace(file, path=folder / file.path) for file in files]


def _cached(
    repository: DataSet,
    benchmark: Benchmark,
    subjects: Sequence[str] | None,
    splits: Collection[str],
) -> list[DataFile]:
    """Returns no files unless all are cached, so that a part is never scored as the whole."""
    folder = repository.cached_folder()
    paths = sorted(filter(Path.is_file, folder.glob("*/*"))) if folder else []
    files = _wanted(_per_subject(paths, benchmark), subjects, splits)
    needed = len(subjects) if subjects else benchmark.subject_count
    is_complete = len({(file.subject, file.split) for file in files}) >= needed * len(splits)
    return files if is_complete else []


def _per_subject(paths: list[Path], benchmark: Benchmark) -> list[DataFile]:
    files = (describe(path, benchmark) for path in paths if path.suffix == ".parquet")
    return [file for file in files if file and file.subject != POOLED]


def _wanted(
    files: list[DataFile], subjects: Sequence[str] | None, splits: Collection[str]
) -> list[DataFile]:
    return [
        file
        for file in files
        if file.split in splits and (subjects is None or file.subject in subjects)
    ]
