"""Reads a model folder's JSON and safetensors files, and says plainly what is wrong with them."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from polyrail.errors import ModelError, first_line

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
OTHER_FORMATS = (".bin", ".gguf", ".pt", ".pth", ".onnx", ".h5", ".msgpack", ".pdparams")
LFS_POINTER = b"version https://git-lfs"


class Checkpoint:
    """The tensors in a folder. Every file is checked at once, so that a bad one fails early."""

    shapes: dict[str, tuple[int, ...]]
    """The shape of every stored tensor."""
    dtype: torch.dtype
    """The floating type that holds most of the bytes."""

    def __init__(self, folder: Path) -> None:
        self.shapes = {}
        self._folder = folder
        self._paths: dict[str, Path] = {}
        float_bytes: Counter[torch.dtype] = Counter()
        for path, listed in _weight_files(folder).items():
            header = _read_header(path)
            if lacking := listed - header.keys():
                raise ModelError(
                    f"{path} lacks the tensor {min(lacking)!r}, which {INDEX} places in it. "
                    f"{_get_again(path)}"
                )
            for name, (shape, dtype) in header.items():
                # The index decides between two shards that hold the same name.
                if name in listed or name not in self._paths:
                    self.shapes[name], self._paths[name] = shape, path
                if dtype is not None:
                    float_bytes[dtype] += math.prod(shape) * dtype.itemsize
        if not float_bytes:
            raise ModelError(
                f"The weights in {folder} hold no float32, float16 or bfloat16 tensor. "
                "Use a checkpoint saved in one of these types."
            )
        self.dtype = float_bytes.most_common(1)[0][0]

    def read(self, name: str) -> Tensor:
        """One tensor as stored, on the host."""
        if name not in self._paths:
            raise ModelError(
                f"The weights in {self._folder} lack the tensor {name!r}. "
                "Check that they belong with config.json, or download the model again."
            )
        # A mapping for each tensor: a shared one would keep every page that was ever read resident.
        with _open_weights(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        content = json.loads(_read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({first_line(error)}). Correct it or download it again."
        ) from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Correct it or download it again.")
    return content


def list_folder(folder: Path) -> list[str]:
    """The names in a folder, broken links included."""
    with _reading(folder):
        return sorted(path.name for path in folder.iterdir())


def read_index(path: Path) -> dict[str, set[str]]:
    """Each shard's file name, with the tensors that the index places in it."""
    places = read_json(path).get("weight_map")
    if not (places and isinstance(places, dict)):
        raise ModelError(f"{path} has no weight_map of tensors to files. {_get_again(path)}")
    shards: dict[str, set[str]] = {}
    for tensor, shard in places.items():
        if not _stays_inside(shard):
            raise ModelError(
                f"{path} places {tensor!r} in {shard!r}, which is not a file inside the model's "
                "folder. Correct it or download it again."
            )
        shards.setdefault(shard, set()).add(tensor)
    return dict(sorted(shards.items()))


def _stays_inside(name: object) -> bool:
    # Judged by spelling, because a hub's cache is made of links that do lead outside.
    if not (isinstance(name, str) and name and name.isprintable()):
        return False
    path = PureWindowsPath(name)  # It knows both kinds of slash.
    return not path.anchor and ".." not in path.parts


def _weight_files(folder: Path) -> dict[Path, set[str]]:
    """The files to read, each with the tensors that it must hold."""
    names = list_folder(folder)
    if WEIGHTS in names:
        return {folder / WEIGHTS: set()}
    if INDEX in names:
        return {folder / shard: listed for shard, listed in read_index(folder / INDEX).items()}
    raise no_weights(str(folder), names)


def no_weights(where: str, names: list[str]) -> ModelError:
    """The error for a model whose files, `names`, include neither the weights nor an index."""
    if strays := [name for name in names if name.endswith(".safetensors")]:
        return ModelError(
            f"{where} has {strays[0]}, but neither {WEIGHTS} nor {INDEX}. "
            f"Download the index, or rename a file that holds the whole model to {WEIGHTS}."
        )
    if others := [name for name in names if name.endswith(OTHER_FORMATS)]:
        return ModelError(
            f"{where} has weights only in a format that Polyrail does not read ({others[0]}). "
            "Use the model's safetensors release, or write one with transformers' save_pretrained."
        )
    return ModelError(
        f"{where} has no weights: neither {WEIGHTS} nor {INDEX}. Download the whole model."
    )


def _read_header(path: Path) -> dict[str, tuple[tuple[int, ...], torch.dtype | None]]:
    """Each tensor's shape, and its type if that is a floating one."""
    with _open_weights(path) as file:
        names = file.keys()
        slices = {name: file.get_slice(name) for name in names}
        return {
            name: (tuple(one.get_shape()), FLOATS.get(one.get_dtype()))
            for name, one in slices.items()
        }


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    # safetensors reports most of these faults as a bad header size, so look first.
    start = _read_bytes(path, len(LFS_POINTER))
    try:
        with _reading(path), safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        # A safetensors file opens with eight bytes of length, then a JSON object.
        fault = "is truncated or damaged" if start[8:9] in b"{" else "is not a safetensors file"
        raise ModelError(f"{path} {fault} ({first_line(error)}). {_get_again(path)}") from error


def _read_bytes(path: Path, limit: int = -1) -> bytes:
    """A file's content, or just its start. It is neither empty nor a pointer."""
    with _reading(path), path.open("rb") as file:
        content = file.read(limit)
    if not content:
        raise ModelError(f"{path} is empty. {_get_again(path)}")
    if content.startswith(LFS_POINTER):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its folder, or download the model by its hub name."
        )
    return content


def _get_again(path: Path) -> str:
    # A hub's cache would only link to the same bad bytes again.
    culprit = path.resolve() if path.is_symlink() else "it"
    return f"Delete {culprit} and download the model again."


@contextmanager
def _reading(path: Path) -> Iterator[None]:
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
