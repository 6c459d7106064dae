"""Reads a tokenizer's JSON settings. A missing file reads as empty."""

from pathlib import Path
from typing import Any

from polyrail.models.checkpoints.paddle_config import flattened
from polyrail.models.files import config_path, read_json


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() or path.is_symlink() else {}


def read_config(folder: Path) -> dict[str, Any]:
    return flattened(read_optional(config_path(folder)))
