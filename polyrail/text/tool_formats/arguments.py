"""A call's arguments, from the JSON or the Python that a model wrote. Nothing is ever run.

What cannot be read gives None.
"""

import ast
import json
import re
from collections.abc import Iterator

DECODER = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.
GAP = re.compile(r"[\s;,]*")
UNPACKED = re.compile(r"tool_call\(\*\*(.*)\)", re.DOTALL)
JSON_WORDS = {"true": True, "false": False, "null": None}


def json_values(text: str) -> Iterator[object]:
    """Each of several. If some of the text is not JSON, the last is None."""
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
                return {one.arg: ast.literal_eval(JsonWords().visit(one.value)) for one in keywords}
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        pass
    return None


class JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node


def as_json(arguments: object) -> str | None:
    if not isinstance(arguments, dict) or None in arguments:
        return None
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None
    # UTF-8 has no lone surrogates, and Python's escape for one is also JSON's.
    return text.encode(errors="backslashreplace").decode()
