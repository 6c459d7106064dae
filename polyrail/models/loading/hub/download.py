"""Decides between the hub and the cache, and never waits long for the hub to answer."""

import logging
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.checkpoints.weight_files import entry_file, no_weights, weight_files
from polyrail.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from polyrail.models.loading.hub import failures
from polyrail.models.loading.hub.files import has_config, has_tokenizer, has_weights, small_files
from polyrail.models.loading.hub.repository import Repository

PATIENCE = 6.0
"""Seconds to wait for the hub's first answer."""
PATIENCE_IF_CACHED = 2.0

Answer = list[str] | ModelError
"""A model's files, or why the hub did not give them."""

# The call for the weights follows the call for the config. It takes over that call's answer, so
# that a start waits once and both calls see one version of the model.
_awaiting_weights: dict[tuple[str, Path, str], tuple[Repository, Answer]] = {}
_hushing = ContextVar("hushing", default=False)


def obtain(repository: Repository, *, weights: bool) -> Path:
    """The model's folder in the cache: up to date if the hub answers, else as it was left."""
    key = (repository.endpoint, repository.cache, repository.name)
    with hushed(repository.library):
        earlier = _awaiting_weights.pop(key, None)
        repository, answer = earlier if earlier and weights else (repository, ask(repository))
        if isinstance(answer, list):
            try:
                folder = _update(repository, answer, weights)
            except ModelError as error:
                if weights:
                    raise  # Older weights may not fit the config that the caller has read.
                answer = error
        if isinstance(answer, ModelError):
            cached = repository.cached()
            if not (cached and has_config(cached) and (not weights or has_weights(cached))):
                raise answer
            folder = cached
    if not weights:
        _awaiting_weights[key] = repository, answer
    return folder


def obtain_adapter(repository: Repository) -> Path:
    with hushed(repository.library):
        if isinstance(answer := ask(repository), ModelError):
            if (cached := repository.cached()) and (cached / ADAPTER_CONFIG).exists():
                return cached
            raise answer
        weights = [name for name in ADAPTER_WEIGHTS if name in answer]
        if not weights or ADAPTER_CONFIG not in answer:
            raise ModelError(
                f"{repository.name!r} on {failures.address(repository)} is not an adapter: it "
                f"needs an {ADAPTER_CONFIG} and an {ADAPTER_WEIGHTS[0]}."
            )
        bring(repository, [weights[0], ADAPTER_CONFIG])
        repository.adopt()
        return repository.folder()


def ask(repository: Repository) -> Answer:
    if repository.offline:
        return failures.not_cached(repository)
    answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    def list_files() -> None:
        try:
            answers.put(repository.list_files())
        except Exception as error:
            answers.put(failures.listing_failed(repository, error))

    patience = PATIENCE_IF_CACHED if _is_whole(repository.cached()) else PATIENCE
    # The clients' own timeouts cover neither a name lookup nor their retries.
    threading.Thread(target=copy_context().run, args=(list_files,), daemon=True).start()
    try:
        return answers.get(timeout=patience)
    except queue.Empty:
        return failures.listing_failed(repository, TimeoutError(f"no answer in {patience:g} s"))


def _update(repository: Repository, listed: list[str], weights: bool) -> Path:
    bring(repository, small_files(repr(repository.name), listed))
    if weights:
        _bring_weights(repository, listed)
    # A version that cannot run yet must not displace one that can.
    if weights or not _is_whole(repository.cached()):
        repository.adopt()
    return repository.folder()


def _bring_weights(repository: Repository, listed: list[str]) -> None:
    entry = entry_file(listed)
    if entry is None:
        raise no_weights(repr(repository.name), listed)
    bring(repository, [entry])
    shards = [file for file in weight_files(repository.folder(), entry) if file != entry]
    if lacking := [shard for shard in shards if shard not in listed]:
        raise ModelError(
            f"{repository.name!r} on {failures.address(repository)} lacks {lacking[0]}, which its "
            f"{entry} lists. Use another copy of the model."
        )
    bring(repository, shards)


def bring(repository: Repository, files: Iterable[str]) -> None:
    for file in files:
        try:
            if not repository.is_current(file):
                # The clients' progress bars may show on a terminal only.
                print(f"Fetching {repository.name}: {file}", file=sys.stderr)
                repository.download(file)
        except Exception as error:
            raise failures.download_failed(repository, file, error) from error


def _is_whole(folder: Path | None) -> bool:
    return bool(folder and has_config(folder) and has_tokenizer(folder) and has_weights(folder))


@contextmanager
def hushed(library: str) -> Iterator[None]:
    """Drops the client's notices about our own calls, even one that we have stopped waiting for."""
    for handler in logging.getLogger(library).handlers:
        handler.addFilter(_is_audible)
    token = _hushing.set(True)
    try:
        yield
    finally:
        _hushing.reset(token)


def _is_audible(record: logging.LogRecord) -> bool:
    return record.levelno <= logging.DEBUG or not _hushing.get()
