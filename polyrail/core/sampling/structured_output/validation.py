"""Validates a finished output, against the keywords that could not be enforced while sampling."""

import json
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import jsonschema
import referencing
import regex
from jsonschema.exceptions import best_match

from polyrail.core.sampling.structured_output.schema_rewrites import Schema, subschemas
from polyrail.errors import first_line

BASE_STEPS, STEPS_PER_CHARACTER = 20_000, 5
"""Validation runs between two engine steps, and nested unions can take exponential time."""
REGEX_SECONDS = 0.2

Errors = Iterator[jsonschema.ValidationError]


def violation(schema: Schema, text: str) -> str | None:
    """Say how a JSON text breaks the schema, or why that cannot be told. None means it is valid."""
    schema = json.loads(json.dumps(schema))
    every = list(subschemas(schema, lambda *_: False))
    # A schema that names no draft may be written in an older one.
    is_old = any(isinstance(one.get("items"), list) for one in every)
    usual = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
    draft: Any = jsonschema.validators.validator_for(schema, usual)
    for one in every:
        one.pop("$schema", None)  # It would bring back the library's own, unbounded, validator.
    steps, limit = count(), BASE_STEPS + STEPS_PER_CHARACTER * len(text)

    def counted(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def check(*arguments: Any) -> Any:
            if next(steps) > limit:
                raise TimeoutError("the schema has too many alternatives")
            return keyword(*arguments)

        return check

    retired = {"dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"]}
    known: dict[str, Any] = retired | draft.VALIDATORS | WITH_REGEXES
    keywords = {name: counted(keyword) for name, keyword in known.items()}
    try:
        # The empty registry keeps the library from fetching a reference.
        validator = jsonschema.validators.extend(draft, keywords)(
            schema, registry=referencing.Registry()
        )
        error = best_match(validator.iter_errors(json.loads(text)))
    except Exception as failure:  # An invalid schema can make a keyword fail in any way.
        return f"it cannot be validated ({first_line(failure):.200})"
    return error and f"it breaks {error.validator or 'a false schema'} at {error.json_path:.200}"


def _matches(pattern: str, text: str) -> bool:
    """Unlike `re`, this library knows Unicode properties, and can give up."""
    return regex.search(pattern, text, timeout=REGEX_SECONDS) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError("The string does not match.")


def _pattern_properties(validator: Any, by_pattern: Schema, value: Any, schema: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in by_pattern.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if key not in schema.get("properties", ()) and not any(_matches(p, key) for p in patterns):
            yield from validator.descend(value[key], inner, path=key)


WITH_REGEXES = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
}
