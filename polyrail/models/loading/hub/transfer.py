"""Lists and downloads a repository's files through its hub's client library.

The client retries, resumes and keeps the cache. This module runs several downloads at once, and
turns the client's exceptions into a `ModelError` that says what to do.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import wait

from polyrail.models.loading.hub.background import run_in_background
from polyrail.models.loading.hub.failures import download_failed, listing_failed, not_cached
from polyrail.models.loading.hub.repository import Repository

PARALLEL_DOWNLOADS = 8


def list_files(repository: Repository, has_cached_copy: bool) -> list[str]:
    """Asks the hub for the repository's files. It gives up sooner if a cached copy can be used."""
    if repository.offline:
        raise not_cached(repository)
    try:
        return repository.list_files(has_cached_copy)
    except Exception as error:
        raise listing_failed(repository, error) from error


def download(repository: Repository, files: Sequence[str]) -> None:
    """Downloads those of the listed `files` that the cache lacks, several at a time."""
    missing = [file for file in files if not repository.is_up_to_date(file)]
    remaining = iter(missing)

    def work() -> None:
        for file in remaining:
            # The clients show their progress bars only on a terminal, and a log needs a line too.
            sys.stderr.write(f"Fetching {repository.label}: {file}\n")
            try:
                repository.download(file)
            except Exception as error:
                missing.clear()  # The other workers finish their files, and start no new ones.
                raise download_failed(repository, file, error) from error

    workers = [run_in_background(work) for _ in missing[:PARALLEL_DOWNLOADS]]
    try:
        wait(workers)
    finally:
        missing.clear()  # The same applies after Ctrl-C.
    for worker in workers:
        worker.result()


def update_ref(repository: Repository, file: str) -> None:
    """Makes offline starts use the listed version. `file` is any file downloaded from it."""
    try:
        repository.update_ref(file)
    except Exception as error:
        raise download_failed(repository, file, error) from error
