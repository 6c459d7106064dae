"""What Polyrail needs from a hub's client library."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar


class Repository(ABC):
    """One model on one hub. A subclass imports its library only when it is made."""

    library: ClassVar[str]
    """The client's package, which also names its logger."""
    other_routes: ClassVar[str]
    """What to try when the hub is out of reach."""
    login: ClassVar[str]
    """How to show the hub who you are."""
    cache_variable: ClassVar[str]
    """The environment variable that moves the cache."""

    endpoint: str
    cache: Path

    def __init__(self, name: str) -> None:
        self.name = name
        self.offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "TRUE", "YES")

    @abstractmethod
    def cached(self) -> Path | None:
        """The folder that earlier downloads filled, wholly or in part. Makes no request."""

    @abstractmethod
    def list_files(self) -> list[str]:
        """Asks the hub for the model's files. May never return."""

    @abstractmethod
    def is_current(self, file: str) -> bool:
        """Whether the cache has the listed version of a file. Makes no request."""

    @abstractmethod
    def download(self, file: str) -> None:
        """Brings the listed version of a file into `folder()`."""

    @abstractmethod
    def folder(self) -> Path:
        """Where the listed versions lie, once one is downloaded."""

    @abstractmethod
    def adopt(self) -> None:
        """Makes `folder()` what `cached()` gives from now on."""

    @abstractmethod
    def status(self, error: Exception) -> int | None:
        """The HTTP status behind one of the library's errors."""
