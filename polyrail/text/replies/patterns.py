"""Patterns are the fixed text around a thought or a call, with slots for the parts that vary."""

import re
from functools import lru_cache
from itertools import takewhile

NAME, ID, INDEX, KEY = SLOTS = "\0\1\2\3"
"""A function's name, a call's id, its position in the reply, and an argument's name."""

ATOM = re.compile(r"<\|[^<>\s]*?\|>|</?[^<>\s=\0-\3]*>?|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)


def atoms(pattern: str) -> list[str]:
    """Split a pattern into tags, words and single characters. It is never cut inside one."""
    return ATOM.findall(pattern)


@lru_cache(maxsize=1024)
def visible_atoms(pattern: str) -> tuple[str, ...]:
    return tuple(atom for atom in atoms(pattern) if not atom.isspace())


def first_atom(pattern: str) -> str:
    return next(iter(visible_atoms(pattern)), "")


def common_prefix(*patterns: str) -> str:
    columns = zip(*map(atoms, patterns), strict=False)
    return "".join(column[0] for column in takewhile(_all_equal, columns))


def common_suffix(*patterns: str) -> str:
    columns = zip(*(reversed(atoms(pattern)) for pattern in patterns), strict=False)
    return "".join(reversed([column[0] for column in takewhile(_all_equal, columns)]))


def without_prefix(text: str, pattern: str) -> str:
    """Like `removeprefix`, but differences in whitespace do not matter."""
    return re.sub(rf"\A\s*{_any_spacing(pattern)}\s*", "", text) if pattern.strip() else text


def without_suffix(text: str, pattern: str) -> str:
    return re.sub(rf"{_any_spacing(pattern)}\s*\Z", "", text) if pattern.strip() else text


def ends_with(text: str, pattern: str) -> bool:
    return without_suffix(text, pattern) != text


def leading_space(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def trailing_space(pattern: str) -> str:
    return pattern[len(pattern.rstrip()) :]


def _any_spacing(pattern: str) -> str:
    return r"\s*".join(map(re.escape, visible_atoms(pattern)))


def _all_equal(column: tuple[str, ...]) -> bool:
    return len(set(column)) == 1
