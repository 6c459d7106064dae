"""Rewrites a JSON schema into one that llguidance can enforce, and closes its objects."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from polyrail.text.replies.parameters import alternatives

Schema = dict[str, Any]

MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
NOT_SCHEMAS = {"const", "enum", "default", "examples"}
UNIONS = {"anyOf", "oneOf"}
CONDITIONS = {"allOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"}
OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
OTHER_KEYS |= {"minProperties", "dependentRequired", "$ref", *UNIONS, *CONDITIONS}
"""A schema with any of these may mean to allow keys that it does not list."""

LARGEST_BOUND = 1e18
HEX = "[0-9a-f]"
UUID_VERSIONS = {
    f"uuid{version}": f"^{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89ab]{HEX}{{3}}-{HEX}{{12}}$"
    for version in range(1, 9)
}
"""These formats are pydantic's, which checks the version."""
DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
FORMAT_PATTERNS = UUID_VERSIONS | {
    "uuid": f"^{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}$",
    "date": f"^{DATE}$",
    "time": f"^{TIME}$",
    "date-time": f"^{DATE}T{TIME}$",
}
"""For where llguidance applies no format: an object's keys, and strings that are not JSON."""
REGEX_PART = re.compile(r"(?s)\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\\k<\w+>|\\.|.")
BACKREFERENCE = re.compile(r"\\[1-9]|\\k<\w+>")


def subschemas(value: object, stops: Callable[[Schema, str], bool]) -> Iterator[Schema]:
    """Yield each object that may be a schema, since a reference can point under any keyword."""
    if isinstance(value, list):
        for item in value:
            yield from subschemas(item, stops)
    elif isinstance(value, dict):
        yield value
        for key, inner in list(value.items()):
            if key not in NOT_SCHEMAS and not stops(value, key):
                is_map = key in MAPS_OF_SCHEMAS and isinstance(inner, dict)
                yield from subschemas(list(inner.values()) if is_map else inner, stops)


def with_closed_objects(schema: Schema) -> Schema:
    """An object that lists its keys takes no others, unless it says so.

    Otherwise a model may go on adding keys that nobody reads. A schema that describes only a part
    of an object stays open, because closing it would forbid the other parts' keys.
    """

    def has_parts(parent: Schema, key: str) -> bool:
        if key == "allOf" and isinstance(parent[key], list) and len(parent[key]) == 1:
            return "properties" in parent
        return key in CONDITIONS or (key in (*UNIONS, "$ref") and "properties" in parent)

    copy: Schema = json.loads(json.dumps(schema))
    parts = (
        {key: one[key]} for one in subschemas(copy, has_parts) for key in one if has_parts(one, key)
    )
    has_shared_parts = any('"$ref"' in json.dumps(part) for part in parts)

    def stays_open(parent: Schema, key: str) -> bool:
        return has_parts(parent, key) or (has_shared_parts and key in ("$defs", "definitions"))

    for one in subschemas(copy, stays_open):
        match one.get("properties"), one.get("required", []):
            case dict(listed), list(required) if (listed or one is copy) and not OTHER_KEYS & {
                *one
            }:
                if all(str(name) in listed for name in required):
                    one["additionalProperties"] = False
    return copy


class Enforceable:
    """A copy of a schema without the constructs that llguidance refuses."""

    def __init__(self, schema: Schema) -> None:
        self.schema: Schema = json.loads(json.dumps(schema))
        self.is_looser = False
        """Whether the copy allows documents that the original does not."""
        for one in subschemas(self.schema, lambda *_: False):
            self._rewrite_names(one)
            self._rewrite_patterns(one)
            self._drop_huge_bounds(one)
            if one.get("not") in ({}, True):  # zod's `never`
                one["allOf"] = [False]

    def _rewrite_names(self, schema: Schema) -> None:
        """Turn `propertyNames` into listed keys or a pattern, as for `dict[Literal[...], int]`."""
        if "propertyNames" not in schema or {"properties", "patternProperties"} & {*schema}:
            return
        values = schema.get("additionalProperties", {})
        match list(alternatives(schema["propertyNames"], self.schema)) or [{}]:
            case [{"enum": [*names]}]:
                schema["properties"] = {name: values for name in names if isinstance(name, str)}
            case [{"const": str(name)}]:
                schema["properties"] = {name: values}
            case [{"pattern": str(pattern)}]:
                schema["patternProperties"] = {pattern: values}
            case [{"format": str(name)}] if name in FORMAT_PATTERNS:
                schema["patternProperties"] = {FORMAT_PATTERNS[name]: values}
            case _:
                return
        schema["additionalProperties"] = False

    def _rewrite_patterns(self, schema: Schema) -> None:
        if isinstance(name := schema.get("format"), str) and name in UUID_VERSIONS:
            schema.setdefault("pattern", UUID_VERSIONS[schema.pop("format")])
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = self._regular(pattern)
        if isinstance(by_pattern := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {
                self._regular(key): by_pattern[key] for key in by_pattern
            }

    def _drop_huge_bounds(self, schema: Schema) -> None:
        """zod gives a float the limits of its type, which are too long to spell as a regex."""
        for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            if isinstance(bound := schema.get(name), float) and abs(bound) > LARGEST_BOUND:
                del schema[name]
                self.is_looser = True

    def _regular(self, pattern: str) -> str:
        """Drop look-arounds and word boundaries, and let back references match anything."""
        kept, depth = [], 0
        for part in REGEX_PART.findall(pattern):
            if depth or part.startswith("(?"):
                depth += part.startswith("(") - (part == ")")
            elif part not in (r"\b", r"\B"):
                kept.append("(?:.*)" if BACKREFERENCE.fullmatch(part) else part)
        self.is_looser |= (regular := "".join(kept)) != pattern
        return regular
