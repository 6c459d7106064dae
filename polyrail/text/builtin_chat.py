"""A conversation as the chat formats that are written in code read it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from polyrail.errors import RequestError
from polyrail.text.messages import Message, check_characters

ROLES = ("system", "user", "assistant")
SYNONYMS = {"developer": "system", "tool": "observation"}
ADVICE = "or put a chat_template.jinja in the model's folder"


class TextMessage(NamedTuple):
    role: str
    text: str
    metadata: str


def text_messages(
    messages: list[Message], options: Mapping[str, Any], roles: Collection[str] = ROLES
) -> list[TextMessage]:
    """Refuses what such a format has no place for, so that nothing is dropped in silence."""
    if options.get("tools") or any(message.get("tool_calls") for message in messages):
        raise RequestError(f"This model's chat format has no tool calls. Leave them out, {ADVICE}.")
    turns = []
    for message in messages:
        role = SYNONYMS.get(message["role"]) or message["role"]
        if role not in roles:
            raise RequestError(
                f"This model's chat format has no role {message['role']!r}. "
                f"Use one of {', '.join(roles)}, {ADVICE}."
            )
        check_characters(message["content"])  # Tools may have been written into it.
        metadata = message.get("metadata")
        turns.append(
            TextMessage(role, message["content"], metadata if isinstance(metadata, str) else "")
        )
    return turns


def continues_final_message(turns: list[TextMessage]) -> bool:
    return turns[-1].role == "assistant"
