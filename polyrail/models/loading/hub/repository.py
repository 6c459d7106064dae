"""What Polyrail needs from a hub's client library."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar


class Repository(ABC):
    """One revision of one repository. A subclass imports its client only when it is created.

    "The listed version" below is the version that the hub reported to `list_files`.
    """

    alternatives: ClassVar[str]
    """What an error message advises when the hub cannot be reached."""
    login: ClassVar[str]
    """How a user logs in to the hub, for error messages."""
    cache_variable: ClassVar[str]
    """The environment variable that moves the cache."""

    endpoint: str
    cache: Path

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.label = f"{name}@{revision}" if revision else name
        self.offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "TRUE", "YES")

    @property
    def address(self) -> str:
        """The endpoint in a form that is safe to print."""
        return without_password(self.endpoint)

    @abstractmethod
    def cached_folder(self) -> Path | None:
        """The cache's folder for this revision, which may be incomplete. Makes no request."""

    @abstractmethod
    def list_files(self, has_cached_copy: bool) -> list[str]:
        """Asks the hub which files this revision has now."""

    @abstractmethod
    def is_up_to_date(self, file: str) -> bool:
        """Whether the cache has the listed version of a file. Makes no request."""

    @abstractmethod
    def download(self, file: str) -> None:
        """Downloads the listed version of a file into the cache."""

    @abstractmethod
    def folder_of(self, file: str) -> Path:
        """The root folder of the listed version, given any file downloaded from it."""

    @abstractmethod
    def update_ref(self, file: str) -> None:
        """Makes `cached_folder` return the listed version, given any file downloaded from it."""

    @abstractmethod
    def http_status(self, error: Exception) -> int | None:
        """The HTTP status behind one of the client's exceptions, if it has one."""


def without_password(text: str) -> str:
    """Removes the user name and password that a mirror's URL may contain."""
    return re.sub(r"//[^/ ]*@", "//", text)
