"""Brings a benchmark's Parquet files from Hugging Face or a mirror, and only those needed."""

from collections.abc import Collection, Sequence
from pathlib import Path

from polyrail.errors import ModelError, OptionError
from polyrail.evaluate.benchmarks import Benchmark
from polyrail.evaluate.file_names import POOLED, DataFile, describe
from polyrail.evaluate.questions import check_subjects
from polyrail.evaluate.tables import require_pyarrow
from polyrail.models.loading.hub import failures
from polyrail.models.loading.hub.download import ask, bring, hushed
from polyrail.models.loading.hub.huggingface import HuggingFace

LOCAL_ROUTE = "--data-dir takes a local copy of the data set."


class DataSet(HuggingFace):
    other_routes = "set HF_ENDPOINT to a mirror"
    kind = "dataset"


def fetch_files(
    benchmark: Benchmark, subjects: Sequence[str] | None, splits: Collection[str]
) -> list[DataFile]:
    """Up to date if the hub answers, else as the cache has them. None means every subject."""
    require_pyarrow(f"{benchmark.repository} from the hub")
    repository = DataSet(benchmark.repository)
    try:
        with hushed(repository.library):
            answer = ask(repository)
            if isinstance(answer, list):
                return _download(repository, answer, benchmark, subjects, splits)
        if files := _cached(repository, benchmark, subjects, splits):
            return files
        raise answer
    except ModelError as error:
        raise OptionError(f"{error} {LOCAL_ROUTE}") from error


def _download(
    repository: DataSet,
    listed: list[str],
    benchmark: Benchmark,
    subjects: Sequence[str] | None,
    splits: Collection[str],
) -> list[DataFile]:
    folder = repository.folder()
    offered = _per_subject([folder / name for name in sorted(listed)], benchmark)
    if not offered:
        raise ModelError(
            f"{repository.name!r} on {failures.address(repository)} has no Parquet files."
        )
    check_subjects(subjects or (), {file.subject for file in offered}, repository.name)
    files = _wanted(offered, subjects, splits)
    bring(repository, [file.path.relative_to(folder).as_posix() for file in files])
    repository.adopt()
    return files


def _cached(
    repository: DataSet,
    benchmark: Benchmark,
    subjects: Sequence[str] | None,
    splits: Collection[str],
) -> list[DataFile]:
    """All that is wanted or nothing, so that a part is never scored as the whole."""
    folder = repository.cached()
    paths = sorted(filter(Path.is_file, folder.glob("*/*"))) if folder else []
    files = _wanted(_per_subject(paths, benchmark), subjects, splits)
    needed = len(subjects) if subjects else benchmark.subject_count
    is_whole = len({(file.subject, file.split) for file in files}) >= needed * len(splits)
    return files if is_whole else []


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
