"""Writes that a crash cannot leave half done."""

import json
import os
from pathlib import Path


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(text, "utf-8")
    flush(draft)
    flush(draft.replace(path).parent)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def flush(path: Path) -> None:
    """Syncs a file's content, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
