"""Prepares messages for the built-in chat formats, which are Python instead of Jinja."""

from collections.abc import Collection
from typing import NamedTuple

from polyrail.errors import RequestError
from polyrail.text.messages import Message, check_characters
from polyrail.text.spec import ChatOptions

ROLES = ("system", "user", "assistant")
SYNONYMS = {"developer": "system", "tool": "observation"}
ADVICE = "or give the model a chat_template"


class TextMessage(NamedTuple):
    role: str
    text: str
    metadata: str


def text_messages(
    messages: list[Message], options: ChatOptions, roles: Collection[str] = ROLES
) -> list[TextMessage]:
    """Raises for tools and roles that the format cannot express, instead of dropping them."""
    if (
        options.tools
        or options.variables.get("tools")
        or any(message.get("tool_calls") for message in messages)
    ):
        raise RequestError(f"This model's chat format has no tool calls. Leave them out, {ADVICE}.")
    converted = []
    for message in messages:
        role = SYNONYMS.get(message["role"]) or message["role"]
        if role not in roles:
            raise RequestError(
                f"This model's chat format has no role {message['role']!r}. "
                f"Use one of {', '.join(roles)}, {ADVICE}."
            )
        check_characters(message["content"])  # Tool definitions may have been added to it.
        metadata = given if isinstance(given := message.get("metadata"), str) else ""
        converted.append(TextMessage(role, message["content"], metadata))
    return converted
