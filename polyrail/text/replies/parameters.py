"""What a tool's JSON schema says about each of its parameters."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from polyrail.text.replies.format import JSON_TYPES, json_type

Schema = Mapping[str, Any]


def alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """Follow references and unions down to the plain schemas, of which a value must fit one."""
    pending: list[Any] = [schema]
    seen = set()
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        match one:
            case {"$ref": str(reference)} if "properties" not in one:
                pending.append(_resolve(reference, root))
            case {"type": _} | {"enum": _} | {"const": _} | {"properties": _}:
                yield one
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
                pending += reversed(options)
            case _:
                yield one if isinstance(one, Mapping) else {}


def types_of(schema: Schema) -> set[str]:
    """The JSON types that a plain schema allows. Integers count as numbers."""
    match schema:
        case {"const": value}:
            return {json_type(value)}
        case {"enum": [*values]}:
            return set(map(json_type, values))
        case {"type": str(name)}:
            names = [name]
        case {"type": [*listed]}:
            names = list(map(str, listed))
        case _:
            names = []
    return {name.replace("integer", "number") for name in names} & {*JSON_TYPES} or {*JSON_TYPES}


def parameter_types(function: Schema, key: str) -> set[str]:
    root, types = function.get("parameters") or {}, set[str]()
    for parameters in alternatives(root, root):
        match parameters:
            case {"properties": {**listed}} if key in listed:
                schema = listed[key]
            case {"additionalProperties": {**schema}}:
                pass
            case _:
                continue
        types.update(*map(types_of, alternatives(schema, root)))
    return types or {*JSON_TYPES}


def _resolve(reference: str, root: Schema) -> object:
    found: object = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
