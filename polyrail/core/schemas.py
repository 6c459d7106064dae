"""Checks a JSON schema's shape and size, before anything is compiled from it."""

import json
from collections.abc import Iterator
from typing import Any

from polyrail.errors import RequestError, first_line

LONGEST = 100_000
"""The most characters that a schema may have."""
DEEPEST = 64


class CheckedSchema(dict[str, Any]):
    """A request's parameters are copied for each of its prompts, and its schema is checked once."""

    text: str
    """The schema as JSON, which is the key of whatever is compiled from it."""


def plain_schema(given: object, name: str) -> CheckedSchema:
    """A copy that holds nothing but JSON. `given` may be its text."""
    if isinstance(given, CheckedSchema):
        return given
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON ({first_line(error)}).") from None
    if not isinstance(schema, dict):
        raise RequestError(f'{name} must be an object such as {{"type": "array"}}, not {text:.60}.')
    if len(text) > LONGEST:
        raise RequestError(f"{name} has more than {LONGEST:,} characters. Shorten it.")
    copy = CheckedSchema(json.loads(text))
    copy.text = text
    for reference in _references(copy, name):
        if not reference.startswith("#"):
            raise RequestError(
                f"{name} refers to {reference!r:.80}, and other documents are never fetched. "
                "Copy that schema into $defs, and refer to it as #/$defs/NAME."
            )
    return copy


def _references(value: object, name: str, depth: int = 0) -> Iterator[str]:
    if depth > DEEPEST:
        raise RequestError(f"{name} is nested more than {DEEPEST} deep. Flatten it.")
    if isinstance(value, dict):
        if isinstance(reference := value.get("$ref"), str):
            yield reference
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _references(inner, name, depth + 1)
