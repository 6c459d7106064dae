"""The sample conversations that a template renders, to show how its model writes a reply.

Every name and value is a word that no template has, so that it can be found in the result.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from polyrail.text.replies.format import Call, json_type

Message = dict[str, Any]

QUESTION, THOUGHT, ANSWER = "zqquestion", "zqthought", "zqanswer"
FUNCTIONS = ("zqfirst", "zqsecond")
IDS = ("zqcallid1", "zqcallid2")
KEYS = ("zqkeya", "zqkeyb")
STRING = "zqvalue"
VALUES: dict[str, Any] = {
    "string": STRING,
    "number": 73519,
    "boolean": True,
    "null": None,
    "array": [73519],
    "object": {"zqinner": 73519},
}
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}
"""Templates name this switch in two ways."""
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", "content")
"""Where templates look for a message's thought. In `content`, it is a part of its own type."""


class Render(Protocol):
    def __call__(self, reply: Message | None, variables: Mapping[str, Any]) -> str | None:
        """Return all that follows the question: the reply, or else the generation prompt.

        Returns None if the template refuses.
        """


def reply(text: str = "", *calls: Call) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": dict(given)}}
            for id_, (name, given) in zip(IDS, calls, strict=False)
        ]
    return message


def with_thought(message: Message, field: str, thought: str) -> Message:
    if field != "content":
        return {field: thought} | message
    parts = [{"type": "thinking", "thinking": thought}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}


def tools_for(*calls: Call) -> list[dict[str, Any]]:
    def schema(value: object) -> dict[str, Any]:
        kind, anything = json_type(value), {"type": "string"}
        inner: dict[str, dict[str, Any]] = {
            "array": {"items": anything},
            "object": {"properties": {}, "additionalProperties": anything},
        }
        return {"type": kind, "description": "A sample.", **inner.get(kind, {})}

    def function(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        listed = {key: schema(value) for key, value in arguments.items()}
        parameters = {"type": "object", "properties": listed, "required": []}
        return {"name": name, "description": "A sample.", "parameters": parameters}

    return [{"type": "function", "function": function(*call)} for call in calls]


def calls_with(arguments: Mapping[str, Any]) -> tuple[Call, Call]:
    return (FUNCTIONS[0], arguments), (FUNCTIONS[1], arguments)


SIMPLE_CALLS = calls_with({KEYS[0]: STRING})
TOOLS = tools_for(*SIMPLE_CALLS)
