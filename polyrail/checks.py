"""Checks of the values that users give, each with a message that says what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import TypeGuard

from polyrail.errors import PolyrailError, suggest


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def make_numbers_plain(record: object) -> None:
    """Convert NumPy scalars in a dataclass to int or float, so that they cannot overflow later."""
    for name, value in vars(record).items():
        if type(value) not in (bool, int, float) and isinstance(value, Real):
            plain = int(value) if isinstance(value, Integral) else float(value)
            object.__setattr__(record, name, plain)


class Checks:
    """Raises `error` for a bad value. None passes every check: it means "unset"."""

    def __init__(self, error: type[PolyrailError]) -> None:
        self.error = error

    def integer(self, name: str, value: object, low: float = -math.inf) -> None:
        if value is not None and not (is_integer(value) and int(value) >= low):
            wanted = "an integer" if low == -math.inf else f"an integer of at least {low}"
            raise self.error(f"{name} must be {wanted}, not {value!r}.")

    def number(self, name: str, value: object, low: float, high: float) -> None:
        if value is None:
            return
        if not isinstance(value, Real) or isinstance(value, bool) or not low <= value <= high:  # type: ignore[operator]
            raise self.error(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")

    def flag(self, name: str, value: object) -> None:
        if value is not None and not isinstance(value, bool):
            raise self.error(f"{name} must be true or false, not {value!r}.")

    def choice(self, name: str, value: object, known: Collection[str]) -> None:
        if value is not None and not (isinstance(value, str) and value in known):
            raise self.error(f"Unknown {name} {value!r}. {suggest(str(value), known)}")
