"""Declares the functions of a vendor's C library to ctypes."""

import ctypes
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple


class Prototype(NamedTuple):
    symbol: str
    arguments: list[Any]
    result: Any = ctypes.c_int
    """Most functions return a status, which is zero on success."""


def bind(library: str, prototypes: Mapping[str, Prototype]) -> SimpleNamespace:
    """Returns the functions under the mapping's keys. Raises `OSError` if any cannot be loaded."""
    loaded, functions = ctypes.CDLL(library), SimpleNamespace()
    for name, prototype in prototypes.items():
        try:
            function = loaded[prototype.symbol]
        except AttributeError as error:
            raise OSError(str(error)) from error
        function.argtypes, function.restype = prototype.arguments, prototype.result
        setattr(functions, name, function)
    return functions
