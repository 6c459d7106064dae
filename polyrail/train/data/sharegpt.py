"""Respells the messages of ShareGPT and of other trainers' data sets as OpenAI's."""

from typing import Any

from polyrail.rows import structured
from polyrail.text.messages import Message, plain_messages

ROLES = dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
ROLES |= {"human": "user", "observation": "tool", "function_response": "tool"}
CALL_ROLES = ("function_call", "tool_call")
"""A message of these roles is the assistant's, and its text is a call or a list of calls."""
SYNONYMS = dict.fromkeys(("loss", "train", "training"), "weight")
SYNONYMS |= dict.fromkeys(("reasoning", "thinking", "thought"), "reasoning_content")


def as_messages(turns: object) -> list[Message]:
    return plain_messages(list(map(_respelt, turns)) if isinstance(turns, list) else turns)


def wrapped_function(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _respelt(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    message = {SYNONYMS.get(key, key): one for key, one in turn.items() if one is not None}
    if "from" in message and "value" in message:
        speaker = str(message.pop("from")).lower()
        message |= {"role": ROLES.get(speaker, speaker), "content": message.pop("value")}
    calls = structured(message.pop("function_call", None) or message.get("tool_calls"))
    if message.get("role") in CALL_ROLES:
        message["role"], calls = "assistant", structured(message.pop("content", None))
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = list(map(wrapped_function, listed))
    return message
