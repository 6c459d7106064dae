"""Models on ModelScope, through its optional client."""

from datetime import datetime
from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.loading.hub.background import with_timeout
from polyrail.models.loading.hub.repository import Repository


class ModelScope(Repository):
    alternatives = (
        "set MODELSCOPE_ENDPOINT to a mirror, try --hub huggingface (HF_ENDPOINT names its mirror)"
    )
    login = "MODELSCOPE_API_TOKEN"
    cache_variable = "MODELSCOPE_CACHE"

    def __init__(self, name: str, revision: str | None = None) -> None:
        try:
            from modelscope_hub import HubApi, HubConfig
        except ImportError as error:
            raise ModelError(
                "--hub modelscope needs the modelscope-hub package. "
                'In a clone of Polyrail, run: pip install ".[modelscope]"'
            ) from error

        super().__init__(name, revision)
        config = HubConfig()
        self.endpoint, self.cache = str(config.endpoint), config.cache_dir
        self._api = HubApi(config)
        self._revision = revision or "master"

    def cached_folder(self) -> Path | None:
        from modelscope_hub.errors import CacheNotFound

        try:
            folder = self._folder()
        except (CacheNotFound, OSError):
            return None
        if self.revision and not folder.as_posix().endswith(f"/snapshots/{self.revision}"):
            raise ModelError(
                f"{folder} is in ModelScope's older cache layout, which cannot tell revisions "
                f"apart. To use {self.label!r}, remove that folder or set MODELSCOPE_CACHE."
            )
        return folder

    def list_files(self, has_cached_copy: bool) -> list[str]:
        files = with_timeout(
            lambda: self._api.list_repo_files(self.name, "model", revision=self._revision),
            has_cached_copy,
        )
        self._listed = {file.path: file for file in files}
        return list(self._listed)

    def is_up_to_date(self, file: str) -> bool:
        # The library would hash all the weights at every start, so compare size and date instead.
        folder, listed = self.cached_folder(), self._listed[file]
        if folder is None or not (folder / file).is_file():
            return False
        stored, changed = (folder / file).stat(), listed.last_modified
        outdated = isinstance(changed, datetime) and changed.timestamp() > stored.st_mtime
        return stored.st_size == listed.size and not outdated

    def download(self, file: str) -> None:
        sha256 = self._listed[file].sha256
        path = self._api.download_file(
            self.name, "model", file, revision=self._revision, expected_sha256=sha256
        )
        # The library keeps a file whose hash matches, and its old date would look outdated again.
        path.touch()

    def folder_of(self, file: str) -> Path:
        return self._folder()

    def update_ref(self, file: str) -> None:
        """Does nothing, because this cache updates a revision's folder in place."""

    def http_status(self, error: Exception) -> int | None:
        from modelscope_hub.errors import APIError

        return error.status_code if isinstance(error, APIError) else None

    def _folder(self) -> Path:
        return self._api.download_repo(
            self.name, "model", revision=self._revision, local_files_only=True
        )
