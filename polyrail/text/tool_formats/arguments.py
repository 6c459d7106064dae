"""Parses a call's arguments from the JSON or Python that a model wrote. No code is ever run.

Every function here gives None for invalid input.
"""

import ast
import json
import re
from collections.abc import Iterator

DECODER = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.
GAP = re.compile(r"[\s;,]*")
UNPACKED = re.compile(r"tool_call\(\*\*(.*)\)", re.DOTALL)
JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def json_values(text: str) -> Iterator[object]:
    """Yield consecutive JSON values, and then None if the rest of the text is not JSON."""
    at = 0
    while (gap := GAP.match(text, at)) and gap.end() < len(text):
        try:
            value, at = DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            yield None
            return
        yield value


def from_json(text: str) -> object:
    values = list(json_values(text))
    return values[0] if len(values) == 1 else None


def from_python(code: str) -> object:
    """Reads `tool_call(city="Oslo")`, where every value is a literal."""
    if unpacked := UNPACKED.fullmatch(code):
        return from_json(unpacked[1])
    try:
        match ast.parse(code, mode="eval").body:
            case ast.Call(func=ast.Name(id="tool_call"), args=[], keywords=keywords):
                convert = JsonConstants().visit
                return {one.arg: ast.literal_eval(convert(one.value)) for one in keywords}
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        pass
    return None


class JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def dump_arguments(arguments: object) -> str | None:
    if not isinstance(arguments, dict) or None in arguments:
        return None
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None
    # UTF-8 cannot encode a lone surrogate. Python's escape for one is valid JSON too.
    return text.encode(errors="backslashreplace").decode()
