"""Downloads a model or an adapter, and falls back on the cached copy when the hub fails."""

from contextlib import suppress
from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.checkpoints.weight_files import entry_file, no_weights, weight_files
from polyrail.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from polyrail.models.gguf.names import choose, parts_of
from polyrail.models.loading.hub.files import (
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    has_config,
    has_weights,
    holds_only_gguf,
    is_complete,
    matching,
    nested_files,
    small_files,
)
from polyrail.models.loading.hub.repository import Repository
from polyrail.models.loading.hub.transfer import download, list_files, update_ref


class HubModel:
    """One version of a model on a hub. The small files are downloaded first, the weights later.

    The hub is asked for the version only once, so the config and the weights belong together even
    if somebody pushes to the repository in between.
    """

    def __init__(self, repository: Repository, gguf_choice: str | None = None) -> None:
        self._repository = repository
        self.gguf: Path | None = None
        self._hub_error: ModelError | None = None
        cached = repository.cached_folder()
        cached_gguf = cached and _cached_gguf(cached, gguf_choice)
        has_cached_copy = cached is not None and bool(cached_gguf or is_complete(cached))
        try:
            self._listing = list_files(repository, has_cached_copy)
            if gguf_choice or holds_only_gguf(self._listing):
                self._fetch_gguf(gguf_choice)
                return
            *others, self._config = small_files(repr(repository.label), self._listing)
            download(repository, [*others, *nested_files(self._listing)])
            # The config comes last, so that a cache which has it has the other small files too.
            download(repository, [self._config])
            self.folder = repository.folder_of(self._config)
            # Offline starts keep using a complete older version until this one has its weights.
            if not has_cached_copy:
                update_ref(repository, self._config)
        except ModelError as error:
            if cached is None or not (cached_gguf or (has_config(cached) and not gguf_choice)):
                raise
            self.folder, self.gguf, self._hub_error = cached, cached_gguf, error

    def _fetch_gguf(self, choice: str | None) -> None:
        repository = self._repository
        files = parts_of(choose(repr(repository.label), self._listing, choice))
        if missing := [file for file in files if file not in self._listing]:
            raise ModelError(f"{repository.label!r} lacks {missing[0]}. Use another copy of it.")
        download(repository, files)
        update_ref(repository, files[0])
        self.folder = repository.folder_of(files[0])
        self.gguf = self.folder / files[0]

    def fetch_weights(self) -> None:
        """Adds the weights to `folder`, in the best format that the repository offers."""
        if self._hub_error:
            if has_weights(self.folder):
                return
            raise self._hub_error
        repository = self._repository
        entry = entry_file(self._listing)
        if entry is None:
            raise no_weights(repr(repository.label), self._listing)
        download(repository, [entry])
        files = list(weight_files(self.folder, entry))
        if missing := [file for file in files if file not in self._listing]:
            raise ModelError(
                f"{repository.label!r} on {repository.address} lacks {missing[0]}, which its "
                f"{entry} lists. Use another copy of the model."
            )
        download(repository, files)
        update_ref(repository, self._config)


def _cached_gguf(folder: Path, choice: str | None) -> Path | None:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    with suppress(ModelError):
        if choice or holds_only_gguf(names):
            files = parts_of(choose("", names, choice))
            return folder / files[0] if set(files).issubset(names) else None
    return None


def download_adapter(repository: Repository) -> Path:
    cached = repository.cached_folder()
    if cached and not (cached / ADAPTER_CONFIG).exists():
        cached = None
    try:
        listing = list_files(repository, has_cached_copy=cached is not None)
    except ModelError:
        if cached is None:
            raise
        return cached
    weights = [name for name in ADAPTER_WEIGHTS if name in listing]
    if not weights or ADAPTER_CONFIG not in listing:
        raise ModelError(
            f"{repository.label!r} on {repository.address} is not an adapter: it needs an "
            f"{ADAPTER_CONFIG} and an {ADAPTER_WEIGHTS[0]}."
        )
    download(repository, [weights[0], *matching(listing, (*TOKENIZER_FILES, *TEMPLATE_FILES))])
    # The config comes last, so that a cache which has it has the weights too.
    download(repository, [ADAPTER_CONFIG])
    update_ref(repository, ADAPTER_CONFIG)
    return repository.folder_of(ADAPTER_CONFIG)
