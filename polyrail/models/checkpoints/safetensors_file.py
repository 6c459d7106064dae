"""Reads a safetensors file."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from polyrail.errors import ModelError, first_line
from polyrail.models.checkpoints.stored import DAMAGED, StoredTensor, map_tensor
from polyrail.models.files import get_again, read_start, reading

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
DTYPES |= {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
if hasattr(torch, "float8_e8m0fnu"):
    DTYPES["F8_E8M0"] = torch.float8_e8m0fnu


def scan(path: Path) -> dict[str, StoredTensor]:
    # The library only validates the header. Reading each tensor through a mapping of its own with
    # the library would parse the header again every time.
    with _opened(path) as file, path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header, names = json.loads(stream.read(length)), file.keys()
    return {name: _stored(path, name, header[name], 8 + length) for name in names}


def _stored(path: Path, name: str, entry: dict[str, Any], values_start: int) -> StoredTensor:
    shape, start = tuple(entry["shape"]), values_start + entry["data_offsets"][0]
    if (dtype := DTYPES.get(entry["dtype"])) is None:
        return StoredTensor(shape, None, partial(_read_with_library, path, name))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredTensor(shape, dtype, partial(map_tensor, path, start, shape, strides, dtype))


def _read_with_library(path: Path, name: str) -> Tensor:
    with _opened(path) as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # safetensors reports most of these faults as a bad header size, so check them first.
    start = read_start(path)
    try:
        with reading(path), safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        # A safetensors file opens with eight bytes of length, then a JSON object.
        fault = DAMAGED if start[8:9] in b"{" else "is not a safetensors file"
        raise ModelError(f"{path} {fault} ({first_line(error)}). {get_again(path)}") from error
