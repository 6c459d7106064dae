"""Presents the Responses API's functions, custom tools and namespaces as plain functions."""

from collections.abc import Iterator
from typing import NamedTuple

from polyrail.server.bodies import Object
from polyrail.server.errors import ApiError

CUSTOM_INPUT = "input"
"""A custom tool takes one free text, which the model writes as this argument."""


class Tool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool
    function: Object


def flat_name(name: object, namespace: object) -> object:
    return f"{namespace}.{name}" if namespace else name


def flattened(tools: list[Object], namespace: str | None = None) -> Iterator[Tool]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": [*inner]} if namespace is None:
                yield from flattened(inner, name)
            case {"type": "function", "name": str(name)}:
                keys = ("description", "parameters", "strict")
                given = {key: tool[key] for key in keys if tool.get(key) is not None}
                yield Tool(name, namespace, False, {"name": flat_name(name, namespace)} | given)
            case {"type": "custom", "name": str(name)}:
                function = {"name": flat_name(name, namespace)} | _as_function(tool)
                yield Tool(name, namespace, True, function)
            case {"type": "web_search", "external_web_access": False}:
                pass  # Codex sends it by default. It may search only a cache, and there is none.
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else tool
                raise ApiError(
                    400,
                    f"tools has an entry of type {kind!r:.60}. This server runs no tools itself: "
                    "each must be a function, a custom tool or a namespace, and have a name.",
                    "tools",
                )


def as_tool_choice(choice: object) -> object:
    """Translate to the form that chat completions use."""
    match choice:
        case {"type": "function" | "custom", "name": name, **rest}:
            return {"function": {"name": flat_name(name, rest.get("namespace"))}}
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            allowed = {"mode": mode, "tools": list(map(as_tool_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {}:
            raise ApiError(
                400, "tool_choice can only name functions and custom tools.", "tool_choice"
            )
    return choice


def _as_function(tool: Object) -> Object:
    text: Object = {"type": "string", "description": "The whole input, as plain text."}
    match tool.get("format"):
        case {"syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"definition": str(grammar)}:  # It cannot be enforced inside an escaped string.
            text["description"] += f" It must follow this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return {"description": tool.get("description") or "", "parameters": parameters, "strict": True}
