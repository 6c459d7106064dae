"""Models on ModelScope, through its optional client."""

from datetime import datetime
from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.loading.hub.repository import Repository


class ModelScope(Repository):
    library = "modelscope_hub"
    other_routes = (
        "set MODELSCOPE_ENDPOINT to a mirror, try --hub huggingface (HF_ENDPOINT names its mirror)"
    )
    login = "MODELSCOPE_API_TOKEN"
    cache_variable = "MODELSCOPE_CACHE"

    def __init__(self, name: str) -> None:
        try:
            from modelscope_hub import HubApi, HubConfig
        except ImportError as error:
            raise ModelError(
                "--hub modelscope needs the modelscope-hub package. "
                'In a clone of Polyrail, run: pip install ".[modelscope]"'
            ) from error

        super().__init__(name)
        config = HubConfig()
        self.endpoint, self.cache = str(config.endpoint), config.cache_dir
        self._api = HubApi(config)

    def cached(self) -> Path | None:
        from modelscope_hub.errors import CacheNotFound

        try:
            return self._api.download_repo(
                self.name, "model", revision="master", local_files_only=True
            )
        except (CacheNotFound, OSError):
            return None

    def list_files(self) -> list[str]:
        files = self._api.list_repo_files(self.name, "model", recursive=False)
        self._listed = {file.path: file for file in files}
        return list(self._listed)

    def is_current(self, file: str) -> bool:
        # The library would hash all the weights at every start. Size and date cost nothing.
        folder, listed = self.cached(), self._listed[file]
        if folder is None or not (folder / file).is_file():
            return False
        stored, changed = (folder / file).stat(), listed.last_modified
        outdated = isinstance(changed, datetime) and changed.timestamp() > stored.st_mtime
        return stored.st_size == listed.size and not outdated

    def download(self, file: str) -> None:
        sha256 = self._listed[file].sha256
        # Touched, because a file whose hash still matches is left with its old date.
        self._api.download_file(self.name, "model", file, expected_sha256=sha256).touch()

    def folder(self) -> Path:
        return self._api.download_repo(self.name, "model", revision="master", local_files_only=True)

    def adopt(self) -> None:
        """This cache has one folder for a model, and updates it in place."""

    def status(self, error: Exception) -> int | None:
        from modelscope_hub.errors import APIError

        return error.status_code if isinstance(error, APIError) else None
