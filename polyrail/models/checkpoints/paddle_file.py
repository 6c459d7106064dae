"""Reads what `paddle.save` wrote: one pickle of a dict of numpy arrays.

Nothing that the pickle names is imported, not even from numpy. The unpickler substitutes stand-ins
that only hold data, and the arrays are built from those afterwards.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.stored import DAMAGED, StoredTensor
from polyrail.models.files import blaming, get_again, read_start, reading

SPLIT_ARRAYS = "UnpackBigParamInfor@@"
# numpy has no bfloat16, so Paddle saves its bits as uint16.
FLOATS = {"f8": torch.float64, "f4": torch.float32, "f2": torch.float16, "u2": torch.bfloat16}
ADVICE = "Use a file that paddle.save wrote from the model's state_dict()."


def scan(path: Path) -> dict[str, StoredTensor]:
    """A pickle cannot be read in part, so the values stay in memory as long as the result."""
    if not read_start(path).startswith(pickle.PROTO):
        raise ModelError(f"{path} is not a file that paddle.save writes. {get_again(path)}")
    with blaming(path, DAMAGED), reading(path), path.open("rb") as file:
        try:
            content = _Unpickler(file).load()
        except _RefusedError as error:
            raise ModelError(f"{path} {error}. {ADVICE}") from None
        arrays = _arrays(content) if isinstance(content, dict) else {}
    if not arrays:
        raise ModelError(f"{path} holds no named tensors at its top level. {ADVICE}")
    return {
        name: StoredTensor(array.shape, FLOATS.get(array.dtype.str[1:]), partial(_read, array))
        for name, array in arrays.items()
    }


def _arrays(content: dict[Any, Any]) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, value in content.items():
        if isinstance(value, tuple) and len(value) == 2:
            _, value = value  # The first item is Paddle's internal name for the parameter.
        if isinstance(name, str) and isinstance(value, _Array):
            arrays[name] = value.build()
    # Paddle splits large arrays, because pickle protocols 2 and 3 cannot hold 4 GiB in one piece.
    for name, split in content.get(SPLIT_ARRAYS, {}).items():
        pieces = [arrays.pop(piece) for piece in split["slices"]]
        arrays[name] = np.concatenate(pieces).reshape(split["OriginShape"])
    return arrays


def _read(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


class _RefusedError(Exception):
    """Its message continues a sentence that starts with the file's name."""


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"b1|[iu][1248]|f[248]", code):
            kind = "Python objects" if code.startswith("O") else f"the type {code!r}"
            raise _RefusedError(f"holds an array of {kind}, not of real numbers")
        self._code, self._is_big_endian = code, False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._is_big_endian = state[1] == ">"

    def build(self) -> np.dtype[Any]:
        return np.dtype((">" if self._is_big_endian else "<") + self._code)


class _Array:
    def __init__(self, *placeholders: object) -> None:
        """Ignores its arguments. numpy pickles an empty array first, and then sets its state."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self._shape, self._dtype, self._by_columns, values = state
        # Python 2 wrote bytes as text.
        self._values = _latin1(values) if isinstance(values, str) else values

    def build(self) -> NDArray[Any]:
        flat: NDArray[Any] = np.frombuffer(self._values, _Dtype.build(self._dtype))
        return flat.reshape(self._shape, order="F" if self._by_columns else "C")


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    """Stands in for `_codecs.encode`, which pickle protocol 2 calls to rebuild bytes."""
    if encoding != "latin1":
        raise _RefusedError(f"names the codec {encoding!r}, which is no part of a tensor")
    return text.encode("latin1")


def _ignored(*arguments: object) -> None:
    """Stands in for `ndarray` and numpy's scalars, which a pickle may name but no weight needs."""


STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.ndarray": _ignored,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _ignored,
    "numpy._core.multiarray.scalar": _ignored,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _latin1,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
    "__builtin__.bytes": lambda: b"",  # Protocol 2 calls this for an empty array's values.
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        full_name = f"{module}.{name}"
        if full_name not in STAND_INS:
            raise _RefusedError(
                f"names {full_name!r}, which is no part of a tensor. "
                "Code in a checkpoint is never run"
            )
        # A new function each time, since a pickle can set the attributes of what it is given.
        return lambda *arguments: STAND_INS[full_name](*arguments)
