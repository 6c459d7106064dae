"""Repositories on Hugging Face or a mirror of it, in the cache that transformers also uses."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from polyrail.models.files import ADAPTER_CONFIG, CONFIGS
from polyrail.models.loading.hub.background import with_timeout
from polyrail.models.loading.hub.repository import Repository, without_password


class HuggingFace(Repository):
    """Downloads file by file. `snapshot_download` needs a tree listing, which some mirrors lack."""

    alternatives = "set HF_ENDPOINT to a mirror, try --hub modelscope"
    login = "`hf auth login` or HF_TOKEN"
    cache_variable = "HF_HUB_CACHE"
    repo_type = "model"

    def __init__(self, name: str, revision: str | None = None) -> None:
        import huggingface_hub
        from huggingface_hub import constants, utils

        super().__init__(name, revision)
        # The library reads its variables once, on import, which in a notebook is often too early.
        self.endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self.cache = Path(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE).expanduser()
        self.offline |= constants.HF_HUB_OFFLINE
        self._client: Any = huggingface_hub
        self._utils: Any = utils
        self._where = {"repo_type": self.repo_type, "cache_dir": self.cache}
        self._commit = ""
        logging.getLogger("huggingface_hub.utils._http").addFilter(_hide_password)

    def cached_folder(self) -> Path | None:
        configs = (self._find(config, self.revision) for config in (*CONFIGS, ADAPTER_CONFIG))
        return next((config.parent for config in configs if config), None) or self._gguf_folder()

    def _gguf_folder(self) -> Path | None:
        """The library finds a file only by its name, and a GGUF file's is not known beforehand."""
        root = self.cache / f"{self.repo_type}s--{self.name.replace('/', '--')}"
        with suppress(OSError, ValueError):
            for path in root.glob("snapshots/*/**/*.gguf"):
                file = Path(*path.relative_to(root).parts[2:]).as_posix()
                if found := self._find(file, self.revision):
                    return found.parents[file.count("/")]
        return None

    def list_files(self, has_cached_copy: bool) -> list[str]:
        # `HfApi.repo_info` makes the same request, but does not retry when it is rate limited.
        utils = self._utils
        utils.validate_repo_id(self.name)
        url = f"{self.endpoint}/api/{self.repo_type}s/{self.name}"
        if self.revision:
            url += f"/revision/{quote(self.revision, safe='')}"
        options = {"headers": utils.build_hf_headers(), "timeout": 30}
        response = with_timeout(lambda: utils.get_session().get(url, **options), has_cached_copy)
        if (response.status_code == 429 or response.is_server_error) and not has_cached_copy:
            response = utils.http_backoff("GET", url, **options)
        if response.is_error:  # Otherwise this would log the hub's advice to log in at each start.
            utils.hf_raise_for_status(response)
        info = response.json()
        if not (isinstance(commit := info.get("sha"), str) and commit.isalnum()):
            raise ValueError("its answer names no commit")
        self._commit = commit
        return [file["rfilename"] for file in info.get("siblings") or ()]

    def is_up_to_date(self, file: str) -> bool:
        return self._find(file, self._commit) is not None

    def download(self, file: str) -> None:
        # Naming the commit keeps a push during the download from mixing two versions.
        self._download(file, self._commit)

    def folder_of(self, file: str) -> Path:
        path = self._find(file, self._commit) or self._download(file, self._commit)
        return path.parents[file.count("/")]

    def update_ref(self, file: str) -> None:
        # The library records a branch's commit whenever a file is requested by the branch's name.
        if self._find(file, self.revision) != self._find(file, self._commit):
            self._download(file, self.revision)

    def http_status(self, error: Exception) -> int | None:
        from huggingface_hub.errors import HfHubHTTPError, HFValidationError

        if isinstance(error, HFValidationError):
            return 404  # No repository can have such a name.
        return error.response.status_code if isinstance(error, HfHubHTTPError) else None

    def _find(self, file: str, revision: str | None) -> Path | None:
        try:
            path = self._client.try_to_load_from_cache(
                self.name, file, revision=revision, **self._where
            )
        except (ValueError, OSError):  # The listing or the download will report what is wrong.
            return None
        return Path(path) if isinstance(path, str) else None

    def _download(self, file: str, revision: str | None) -> Path:
        return Path(
            self._client.hf_hub_download(
                self.name, file, revision=revision, endpoint=self.endpoint, **self._where
            )
        )


def _hide_password(record: logging.LogRecord) -> bool:
    """The library logs a request's whole URL when it retries."""
    record.msg, record.args = without_password(record.getMessage()), ()
    return True
