"""Models on Hugging Face or a mirror of it, in the cache that transformers also uses."""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from polyrail.models.loading.hub.repository import Repository


class HuggingFace(Repository):
    library = "huggingface_hub"
    other_routes = "set HF_ENDPOINT to a mirror, try --hub modelscope"
    login = "`hf auth login` or HF_TOKEN"
    cache_variable = "HF_HUB_CACHE"
    kind = "model"

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants, utils

        super().__init__(name)
        # The library reads its variables once, on import, which in a notebook is often too early.
        self.endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self.cache = Path(os.environ.get("HF_HUB_CACHE") or constants.HF_HUB_CACHE).expanduser()
        self.offline |= constants.HF_HUB_OFFLINE
        self._tools: Any = utils
        self._root = self.cache / f"{self.kind}s--{name.replace('/', '--')}"
        self._main = self._root / "refs" / "main"
        self._commit = ""

    def cached(self) -> Path | None:
        try:
            return self._root / "snapshots" / self._main.read_text().strip()
        except OSError:
            return None

    def list_files(self) -> list[str]:
        # Every start asks this, and importing `HfApi` to ask it would add 0.2 s.
        self._tools.validate_repo_id(self.name)
        address = f"{self.endpoint}/api/{self.kind}s/{self.name}"
        headers = self._tools.build_hf_headers()
        # The timeout only frees the socket, long after the caller has stopped waiting.
        answer = self._tools.get_session().get(address, headers=headers, timeout=30)
        self._tools.hf_raise_for_status(answer)
        info = answer.json()
        if not (isinstance(commit := info.get("sha"), str) and commit.isalnum()):
            raise ValueError("its answer names no commit")
        self._commit = commit
        return [file["rfilename"] for file in info.get("siblings") or ()]

    def is_current(self, file: str) -> bool:
        return (self.folder() / file).is_file()

    def download(self, file: str) -> None:
        from huggingface_hub import HfApi

        # By commit, so that a push in mid-download cannot mix two versions.
        HfApi(endpoint=self.endpoint).hf_hub_download(
            self.name, file, repo_type=self.kind, revision=self._commit, cache_dir=self.cache
        )

    def folder(self) -> Path:
        return self._root / "snapshots" / self._commit

    def adopt(self) -> None:
        if self.cached() == self.folder():
            return
        with suppress(OSError):  # A read-only cache still serves this start.
            self._main.parent.mkdir(exist_ok=True)
            draft = self._root / f"{uuid.uuid4().hex}.incomplete"
            draft.write_text(self._commit)
            draft.replace(self._main)

    def status(self, error: Exception) -> int | None:
        from huggingface_hub.errors import HfHubHTTPError, HFValidationError

        if isinstance(error, HFValidationError):
            return 404  # No model can have such a name.
        return error.response.status_code if isinstance(error, HfHubHTTPError) else None
