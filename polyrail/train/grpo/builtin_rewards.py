"""The rewards that need no file. They are written as a user's own would be."""

import json
import re
from collections.abc import Callable
from typing import Any

FINAL_ANSWERS = (
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL),
    re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"),
    re.compile(r"####([^\n#]*)"),
)
"""The usual ways to mark the result at the end of a worked answer."""


def exact_answer(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 if the final answer is that of the row's `answer` column, and otherwise 0."""
    if None in answer:
        raise ValueError("the row has no answer")
    pairs = zip(completions, answer, strict=True)
    return [float(_final_answer(_reply(one)) == _final_answer(str(x))) for one, x in pairs]


def valid_json(completions: list[Any], **_: Any) -> list[float]:
    """1 if the whole reply is a JSON object or array, and otherwise 0."""
    return [float(_is_json(_reply(one))) for one in completions]


def _reply(completion: Any) -> str:
    """The text after any thought."""
    text: str = completion if isinstance(completion, str) else completion[-1]["content"]
    return text.rpartition("</think>")[2]


def _final_answer(text: str) -> str:
    marked = next(filter(None, (pattern.findall(text) for pattern in FINAL_ANSWERS)), [text])
    return str(marked[-1]).strip().removesuffix(".")


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # `int` refuses NaN.
    except (ValueError, RecursionError):
        return False


BUILTIN_REWARDS: dict[str, Callable[..., list[float]]] = {
    "exact_answer": exact_answer,
    "valid_json": valid_json,
}
