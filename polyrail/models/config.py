"""A checkpoint's `config.json`, read with errors that name the entry at fault."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from polyrail.errors import ModelError, suggest
from polyrail.ops import ActivationKind

T = TypeVar("T")

ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class ConfigSchema:
    """The defaults, other key names and unsupported settings of a family's `config.json`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the entries that a config lacks. An entry that is null does not get one."""
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Other names for an entry, in order of preference."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that change the maths, each with the only value that is implemented."""

    def __or__(self, other: "ConfigSchema") -> "ConfigSchema":
        return ConfigSchema(
            **{part: {**mine, **vars(other)[part]} for part, mine in vars(self).items()}
        )


class Config:
    """Typed access to a config's entries. Null counts as absent, and no default means required."""

    def __init__(self, values: Mapping[str, Any], source: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source
        self._given = values
        self._keys_in_file: dict[str, str] = {}

    def changed(self, **values: Any) -> "Config":
        config = Config({**self._given, **values}, self.source)
        config._keys_in_file = self._keys_in_file
        return config

    def read_in(self, dialect: ConfigSchema) -> "Config":
        """Returns the config with the schema's defaults and names, and checks its fixed entries."""
        found = {
            key: spelling
            for key, spellings in dialect.spellings.items()
            for spelling in reversed(spellings)
            if spelling in self.values
        }
        renamed = {key: self.values[spelling] for key, spelling in found.items()}
        config = Config({**dialect.defaults, **self._given, **renamed}, self.source)
        config._keys_in_file = {
            key: spellings[0] for key, spellings in dialect.spellings.items()
        } | found
        for key, value in dialect.fixed.items():
            config.require(key, value)
        return config

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.complaint(key, "a positive integer")
        return value

    def token(self, key: str) -> int:
        value = self.values.get(key)
        if type(value) is not int or value < 0:
            raise self.complaint(key, "a token id")
        return value

    def divisor(self, key: str, whole: int, default: int | None = None) -> int:
        if whole % (value := self.size(key, default)):
            raise self.complaint(key, f"a divisor of {whole}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.complaint(key, "a number that is not negative")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.complaint(key, "above 0")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self.complaint(key, "true or false")
        return bool(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 0:
            raise self.complaint(key, "an integer that is not negative")
        return value

    def choice(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self.values.get(key, default), str) or value not in allowed:
            raise self.complaint(key, " or ".join(allowed))
        return value

    def for_each_layer(self, key: str, meanings: Mapping[Any, T], default: Sequence[T]) -> list[T]:
        """Reads a list with an entry for each layer, of which there are as many as in `default`."""
        if (given := self.values.get(key)) is None:
            return list(default)
        is_whole = isinstance(given, list) and len(given) >= len(default)
        if not (is_whole and all(isinstance(one, str | int) and one in meanings for one in given)):
            raise self.complaint(key, f"{' or '.join(map(str, meanings))} for each layer")
        return [meanings[one] for one in given[: len(default)]]

    def section(self, key: str) -> "Config":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.complaint(key, "an object")
        return Config(value, f"{self.source}, {key}")

    def activation(self, key: str, default: str) -> ActivationKind:
        name = str(self.values.get(key, default))
        if name not in ACTIVATIONS:
            raise ModelError(f"{self.source}: unknown {key} {name!r}. {suggest(name, ACTIVATIONS)}")
        return ACTIVATIONS[name]

    def require(self, key: str, implemented: Any) -> None:
        if self.values.get(key, implemented) != implemented:
            raise ModelError(
                f"{self.source}: {key} is {json.dumps(self.values[key])}, which Polyrail does not "
                f"implement for this family. Use a model where it is {json.dumps(implemented)}."
            )

    def complaint(self, key: str, wanted: str) -> ModelError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return ModelError(f"{self.source}: {self.spelling(key)} must be {wanted}, and is {found}.")

    def spelling(self, key: str) -> str:
        """The name that the file uses for an entry, for error messages."""
        return self._keys_in_file.get(key, key)
