"""Tools, a conversation that has used them, and schemas, as OpenAI's clients send them."""

WEATHER = {
    "name": "weather",
    "description": "Today's weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "北京"]}, "metric": {"type": "boolean"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def naming(name):
    return {"type": "function", "function": {"name": name}}


def allowing(*names, mode="auto"):
    allowed = {"mode": mode, "tools": list(map(naming, names))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


QUESTION = {"role": "user", "content": "Is the sky blue in Oslo?"}
CALLS = [call("weather", '{"city": "Oslo", "metric": true}'), call("clock", "")]
USED = [
    QUESTION,
    {"role": "assistant", "content": None, "refusal": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "weather", "content": [{"type": "text", "text": "blue"}]},
    {"role": "tool", "tool_call_id": "clock", "content": "12"},
]

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "鲸鱼", None]}},
}
