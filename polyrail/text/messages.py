"""Validates a conversation, and normalises it to the form that chat templates expect."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from polyrail.errors import RequestError
from polyrail.text.chat import Chat

Conversation = Sequence[Mapping[str, Any]] | Chat
Message = dict[str, Any]

EXAMPLE = '{"role": "user", "content": "Hello"}'


def plain_messages(conversation: object) -> list[Message]:
    """Return copies of the messages, with string content and with calls' arguments as dicts."""
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise RequestError(
            f"A conversation must be a list of one or more messages such as {EXAMPLE}, "
            f"not {_brief(conversation)}."
        )
    messages = [_plain(message, f"messages[{index}]") for index, message in enumerate(conversation)]
    for message in messages:
        for value in message.values():
            if isinstance(value, str):
                check_characters(value)
    return messages


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt holds a lone surrogate (U+{ord(text[error.start]):04X}), which is "
            "not a character. Remove it, or check the encoding that the text was read with."
        ) from None


def _plain(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{name} must look like {EXAMPLE}, not {_brief(message)}.")
    role, content = message.get("role"), message.get("content")
    if not (isinstance(role, str) and role):
        raise RequestError(
            f'{name} needs a role such as "system", "user" or "assistant", not {_brief(role)}.'
        )
    # Clients send null for the fields that a reply lacked, but templates test only for the key.
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"The tool_calls of {name} must be a list, not {_brief(calls)}.")
        plain["tool_calls"] = [_parse_arguments(call, name) for call in calls]
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, name) for part in content)
    if isinstance(content, str) or (content is None and calls):
        return plain | {"content": content or ""}
    raise RequestError(
        f"{name} needs content that is a string or a list of text parts, not {_brief(content)}."
    )


def _parse_arguments(call: Any, name: str) -> object:
    """OpenAI's arguments are JSON in a string, which a template would quote a second time."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                arguments = json.loads(text) if text.strip() else {}
            except (ValueError, RecursionError):
                arguments = None
            if not isinstance(arguments, dict):
                raise RequestError(
                    f"{name} has a call whose arguments are {_brief(text)}. Give a JSON object."
                )
            return {**call, "function": {**function, "arguments": arguments}}
    return call


def _text_of(part: object, name: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping):
        if (kind := part.get("type", "text")) != "text":
            raise RequestError(
                f"{name} has a part of type {_brief(kind)}, but only text can be read. Remove it."
            )
        if isinstance(text := part.get("text"), str):
            return text
    raise RequestError(
        f'Each part of {name} must look like {{"type": "text", "text": "Hello"}}, '
        f"not {_brief(part)}."
    )


def _brief(value: object) -> str:
    return " ".join(reprlib.repr(value).splitlines())
