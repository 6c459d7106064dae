"""Validates a conversation, and normalises it to the form that chat templates expect."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.image_parts import MARKER, image_source, is_image, marker

Conversation = Sequence[Mapping[str, Any]] | Chat
Message = dict[str, Any]

EXAMPLE = '{"role": "user", "content": "Hello"}'
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The types of part that hold text, each with the key that holds it."""
INVALID_ARGUMENTS = "invalid_arguments"


class TextParts(str):
    """Several text parts, joined by line breaks. A template that can join them gets `parts`."""

    parts: list[str]

    @classmethod
    def of(cls, parts: list[str]) -> str:
        if len(parts) < 2:
            return "".join(parts)
        # No line break is added beside an image.
        runs = groupby(parts, lambda part: bool(MARKER.fullmatch(part)))
        joined = cls("".join(("" if are_images else "\n").join(run) for are_images, run in runs))
        joined.parts = parts
        return joined


class NoContent(str):
    """Null content. It acts as an empty string, and a template that can take None is given that."""


def plain_messages(conversation: object, images: list[object] | None = None) -> list[Message]:
    """Return copies of the messages, with string content and with calls' arguments as dicts.

    Each image's source is added to `images`, and leaves a marker in the content. Without that
    list, images are refused.
    """
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise RequestError(
            f"A conversation must be a list of one or more messages such as {EXAMPLE}, "
            f"not {_brief(conversation)}."
        )
    return [_plain(one, f"messages[{index}]", images) for index, one in enumerate(conversation)]


def with_system(messages: Sequence[Mapping[str, Any]], system: object) -> list[Mapping[str, Any]]:
    """Puts a system prompt that a data file keeps in a column of its own before the messages."""
    if not system:
        return list(messages)
    if messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if messages[0].get("content") != system:
        raise RequestError("The row has two system prompts: a column and a message. Keep one.")
    return list(messages)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of JSON-like data, in which every string and key has been changed."""
    match value:
        case TextParts():
            return TextParts.of(list(map(change, value.parts)))
        case str():
            return change(value)
        case dict():
            return {
                map_strings(key, change): map_strings(one, change) for key, one in value.items()
            }
        case list() | tuple():
            items = [map_strings(one, change) for one in value]
            return items if isinstance(value, list) else tuple(items)
    return value


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The prompt holds a lone surrogate (U+{ord(text[error.start]):04X}), which is "
            "not a character. Remove it, or check the encoding that the text was read with."
        ) from None


def _plain(message: object, name: str, images: list[object] | None) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{name} must look like {EXAMPLE}, not {_brief(message)}.")
    role, content = message.get("role"), message.get("content")
    if not (isinstance(role, str) and role):
        raise RequestError(
            f'{name} needs a role such as "system", "user" or "assistant", not {_brief(role)}.'
        )
    # Clients send null for the fields that a reply lacked, but templates test only for the key.
    plain = {key: value for key, value in message.items() if value is not None}
    for value in plain.values():
        if isinstance(value, str):
            check_characters(value)
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"The tool_calls of {name} must be a list, not {_brief(calls)}.")
        plain["tool_calls"] = [_plain_call(call, name) for call in calls]
    if plain.get("function_call") or plain.get("audio"):
        raise RequestError(f"{name} has a function_call or audio. Use tool_calls and text.")
    if isinstance(content, list | tuple):
        thoughts = [
            part["thinking"] for part in content if role == "assistant" and _is_thought(part)
        ]
        parts = [part for part in content if not (thoughts and _is_thought(part))]
        if role == "assistant" and any(map(is_image, parts)):
            raise RequestError(
                f"{name} is the assistant's, and has an image. Send it as the user's."
            )
        content = TextParts.of([_text_of(part, name, images) for part in parts])
        if thoughts:
            plain["reasoning_content"] = "\n".join(thoughts)
            check_characters(plain["reasoning_content"])
    elif content is None and role in ("assistant", "tool"):  # It only thought, called or refused.
        content = NoContent()
    if not isinstance(content, str):
        raise RequestError(
            f"{name} needs content that is a string or a list of parts, not {_brief(content)}."
        )
    if refusal := plain.pop("refusal", None):
        content = "\n".join(filter(None, [content, str(refusal)]))
    return plain | {"content": content}


def _plain_call(call: Any, name: str) -> Message:
    match call:
        case {"function": {"name": str()} as function, **others}:
            pass
        case {"name": str(), **others}:  # transformers also takes a call without its wrapper.
            function = {key: call[key] for key in ("name", "arguments") if key in call}
        case _:
            raise RequestError(
                f'Each of tool_calls must look like {{"function": {{"name": "weather", '
                f'"arguments": "{{}}"}}}}, and {name} has {_brief(call)}.'
            )
    arguments = _plain_arguments(function.get("arguments"))
    if "arguments" in others:
        others["arguments"] = arguments
    return {**call, **others, "function": {**function, "arguments": arguments}}


def _plain_arguments(given: object) -> Mapping[str, Any]:
    """OpenAI's arguments are JSON in a string, which a template would quote a second time.

    Broken ones are kept as text, so that an agent can tell the model of its mistake.
    """
    arguments = given
    if isinstance(given, str):
        try:
            arguments = json.loads(given) if given.strip() else None
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            arguments = given
    if isinstance(arguments, Mapping | None):
        return arguments or {}
    return {INVALID_ARGUMENTS: given}


def _is_thought(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "thinking"
        and isinstance(part.get("thinking"), str)
    )


def _text_of(part: object, name: str, images: list[object] | None) -> str:
    if isinstance(part, str):
        check_characters(part)
        return part
    if isinstance(part, Mapping):
        if images is not None and is_image(part):
            images.append(image_source(part, name))
            return marker(len(images) - 1)
        if not isinstance(kind := part.get("type", "text"), str) or kind not in TEXT_KEYS:
            readable = "text" if images is None else "text and images"
            raise RequestError(
                f"{name} has a part of type {_brief(kind)}, but only {readable} can be read. "
                "Remove it."
            )
        if isinstance(text := part.get(TEXT_KEYS[kind]), str):
            check_characters(text)
            return text
    raise RequestError(
        f'Each part of {name} must look like {{"type": "text", "text": "Hello"}}, '
        f"not {_brief(part)}."
    )


def _brief(value: object) -> str:
    return " ".join(reprlib.repr(value).splitlines())
