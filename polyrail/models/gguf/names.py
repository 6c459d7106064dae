"""Which of a folder's or a repository's GGUF files make up the model that a user means."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath

from polyrail.errors import ModelError

SUFFIX = ".gguf"
SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
DEFAULT_QUANTIZATION = "Q4_K_M"
"""As in llama.cpp and Ollama."""


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts_of(name: str) -> list[str]:
    """All the files of a model, given any one of them."""
    if (split := SPLIT.fullmatch(name)) is None:
        return [name]
    numbers = range(1, max(int(split["count"]), 1) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}{SUFFIX}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """Each model's first file. A vision tower's file and an importance matrix are no models."""
    inside = (name for name in names if is_gguf(name) and _stays_inside(name))
    return sorted(
        {parts_of(name)[0] for name in inside if not re.search("mmproj|imatrix\\.", name)}
    )


def choose(where: str, names: Iterable[str], choice: str | None) -> str:
    """`choice` is a file's name, or a quantisation such as Q4_K_M."""
    if not (models := models_among(names)):
        raise ModelError(f"{where} has no GGUF files. Leave out {choice!r}.")
    if choice is None and len(models) == 1:
        return models[0]
    if choice and is_gguf(choice):
        found = [name for name in models if name == parts_of(choice)[0]]
    else:
        label = re.escape(choice or DEFAULT_QUANTIZATION)
        pattern = re.compile(rf"(^|[-._/]){label}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        found = list(filter(pattern.search, models))
    if len(found) != 1:
        raise ModelError(
            f"{where} has {len(found) or 'no'} GGUF models for {choice or DEFAULT_QUANTIZATION}. "
            f"Add a slash and one of these to its name: {', '.join(found or models):.1000}."
        )
    return found[0]


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # A Windows path splits at both kinds of slash.
    return not path.anchor and ".." not in path.parts
