"""Reads a model folder's small files without torch, and says plainly what is wrong with them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from polyrail.errors import ModelError, PolyrailError, first_line

CONFIG = "config.json"
CONFIGS = (CONFIG, "model_config.json")
"""The names of a config, in order of preference. Paddle's older checkpoints use the second."""
QUANTIZATION_CONFIGS = ("quantize_config.json", "quant_config.json")
"""The files in which AutoGPTQ and AutoAWQ keep their settings."""
MODELOPT_CONFIG = "hf_quant_config.json"
MODULES, ENCODING_CONFIG = "modules.json", "sentence_bert_config.json"
PROMPTS_CONFIG, POOLING_CONFIGS = "config_sentence_transformers.json", "*Pooling/config.json"
"""The files that sentence-transformers adds to an embedder or a reranker."""
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
"""Either may hold the settings of a model's image processor."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LFS_POINTER = b"version https://git-lfs"


def config_path(folder: Path) -> Path:
    """The path of the model's config. If there is none, the path that config.json would have."""
    names = list_folder(folder)
    return folder / next((name for name in CONFIGS if name in names), CONFIG)


def list_folder(folder: Path) -> list[str]:
    """The names in a folder, broken links included."""
    with reading(folder):
        return sorted(path.name for path in folder.iterdir())


def read_json_value(path: Path) -> Any:
    """Reads a JSON file, in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({first_line(error)}). Correct it or download it again."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise ModelError(f"{path} does not hold a JSON object. Correct it or download it again.")
    return content


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, which may be empty. Drops a byte order mark and unifies line endings."""
    with blaming(path), reading(path):
        if path.stat().st_size:
            read_start(path)  # This refuses a Git LFS pointer.
        return path.read_text(encoding="utf-8-sig")


def read_start(path: Path) -> bytes:
    """Reads enough of a file to tell its format, with the checks of `read_bytes`."""
    return read_bytes(path, 512)


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """Reads a file, or its first `limit` bytes. Refuses an empty file and a Git LFS pointer."""
    with reading(path), path.open("rb") as file:
        content = file.read(limit)
    if not content:
        raise ModelError(f"{path} is empty. {get_again(path)}")
    if content.startswith(LFS_POINTER):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its folder, or download the model by its hub name."
        )
    return content


def get_again(path: Path) -> str:
    """The sentence that tells a user how to replace a damaged file."""
    # In a hub's cache the file is a link, and deleting only the link would bring the damage back.
    culprit = path.resolve() if path.is_symlink() else "it"
    return f"Delete {culprit} and download the model again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into a `ModelError` about this path."""
    try:
        yield
    except FileNotFoundError as error:
        if path.is_symlink():
            raise ModelError(
                f"{path} is a link to {path.readlink()}, which does not exist. "
                "Copy the model with its links followed (`cp -rL`), or download it again."
            ) from error
        raise ModelError(f"{path} is missing. Download the whole model again.") from error
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read ({error.strerror or first_line(error)}). "
            "Check the path and its permissions."
        ) from error


@contextmanager
def blaming(path: Path, fault: str = "cannot be read") -> Iterator[None]:
    """Turns any exception in the block into a `ModelError` that reads "<path> <fault>"."""
    try:
        yield
    except PolyrailError:
        raise
    except MemoryError as error:
        raise ModelError(
            f"{path} needs more memory than is free, or is damaged and states a false size. "
            "Free some memory, or download the model again."
        ) from error
    except Exception as error:  # Third-party parsers raise exceptions of many types.
        raise ModelError(f"{path} {fault} ({first_line(error)}). {get_again(path)}") from error
