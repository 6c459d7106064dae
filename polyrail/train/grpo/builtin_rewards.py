"""The rewards that need no file. They are written as a user's own would be."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

FINAL_ANSWERS = (
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL),
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####([^\n#]*)"),
)
"""The usual ways to mark the result at the end of a worked answer."""
NUMBER = re.compile(r"-?(0|[1-9]\d{0,2}(,\d{3})+|[1-9]\d*)(\.\d+)?")


def exact_answer(completions: list[Any], answer: Any = (None,), **_: Any) -> list[float]:
    """1 if the final answer is that of the row's `answer` column, or one of a list there."""
    if None in answer:
        raise ValueError("the row has no answer column; name it with --columns answer=NAME")
    accepted = (one if isinstance(one, list) else [one] for one in answer)
    return [
        float(_final_answer(_reply(completion)) in map(_final_answer, map(str, targets)))
        for completion, targets in zip(completions, accepted, strict=True)
    ]


def valid_json(completions: list[Any], **_: Any) -> list[float]:
    """1 if the whole reply is a JSON object or array, and otherwise 0."""
    return [float(_is_json(_reply(one))) for one in completions]


def _reply(completion: Any) -> str:
    """The text after any thought."""
    text: str = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2]


def _final_answer(text: str) -> str | Decimal:
    marked = next(filter(None, (pattern.findall(text) for pattern in FINAL_ANSWERS)), [text])
    final = str(marked[-1]).strip().removesuffix(".")
    return Decimal(final.replace(",", "")) if NUMBER.fullmatch(final) else final


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # `int` refuses NaN.
    except (ValueError, RecursionError):
        return False


BUILTIN_REWARDS: dict[str, Callable[..., list[float]]] = {
    "exact_answer": exact_answer,
    "valid_json": valid_json,
}
