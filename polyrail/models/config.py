"""A checkpoint's `config.json`, read with errors that name the entry at fault."""

import math
from collections.abc import Mapping
from typing import Any

from polyrail.errors import ModelError, suggest
from polyrail.ops import ActivationKind

ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Config:
    """An entry that is null counts as absent. One with no default must be there."""

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.complaint(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.complaint(key, "a number that is not negative")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self.complaint(key, "true or false")
        return bool(value)

    def section(self, key: str) -> dict[str, Any]:
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.complaint(key, "an object")
        return value

    def activation(self, key: str, default: str) -> ActivationKind:
        name = str(self.values.get(key, default))
        if name not in ACTIVATIONS:
            raise ModelError(f"{self.source}: unknown {key} {name!r}. {suggest(name, ACTIVATIONS)}")
        return ACTIVATIONS[name]

    def complaint(self, key: str, wanted: str) -> ModelError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return ModelError(f"{self.source}: {key} must be {wanted}, and is {found}.")
