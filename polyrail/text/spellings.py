"""The different ways in which templates want the same message to be spelt.

A template's spellings are found once, when it is loaded. None changes what a message says.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from itertools import count
from typing import Any

from polyrail.text.image_parts import MARKER, as_parts
from polyrail.text.messages import Message, NoContent, TextParts
from polyrail.text.replies.format import to_json
from polyrail.text.replies.samples import THOUGHT_FIELDS, with_thought

Spelling = Callable[[list[Message]], list[Message]]

NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
SENT_THOUGHT_FIELDS = THOUGHT_FIELDS[:3]
"""Where clients put the thought of a reply that they send back."""


def content_as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": _parts(message["content"])} for message in messages]


def thought_in_every_reply(messages: list[Message]) -> list[Message]:
    return [
        {"reasoning_content": ""} | message if message["role"] == "assistant" else message
        for message in messages
    ]


def ids_of_nine_characters(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse any other. An id is hashed, so that each turn gives the same."""

    def shortened(id_: str, name: str) -> str:
        digest = hashlib.sha256(id_.encode(errors="replace")).hexdigest()
        return id_ if NINE_CHARACTERS.fullmatch(id_) else digest[:9]

    return _with_ids(messages, shortened)


def ids_that_name_the_function(messages: list[Message]) -> list[Message]:
    """Kimi K2's template writes a call's id in place of its name."""
    numbers = count()
    return _with_ids(messages, lambda _, name: f"functions.{name}:{next(numbers)}")


def arguments_as_text(messages: list[Message]) -> list[Message]:
    def as_text(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": to_json(function["arguments"])}}

    return [
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def null_content_beside_calls(messages: list[Message]) -> list[Message]:
    return [
        message | {"content": message["content"] or None} if "tool_calls" in message else message
        for message in messages
    ]


def null_content_as_given(messages: list[Message]) -> list[Message]:
    return [
        one | {"content": None}
        if "tool_calls" in one and isinstance(one["content"], NoContent)
        else one
        for one in messages
    ]


FOR_TEXT: tuple[Spelling, ...] = (thought_in_every_reply, content_as_parts)
FOR_CALLS: tuple[Spelling, ...] = (
    ids_of_nine_characters,
    arguments_as_text,
    null_content_beside_calls,
    ids_that_name_the_function,
)


def with_thoughts_in(field: str, messages: list[Message]) -> list[Message]:
    """Put each reply's thought where the template looks for it."""

    def moved(message: Message) -> Message:
        thoughts = (message.get(name) for name in SENT_THOUGHT_FIELDS)
        thought = next((one for one in thoughts if one and isinstance(one, str)), None)
        is_reply = message["role"] == "assistant"
        return with_thought(message, field, thought) if thought and is_reply else message

    return list(map(moved, messages))


def with_parts_for(roles: Collection[str], messages: list[Message]) -> list[Message]:
    """A template that joins text parts itself does it as its model was trained.

    A message with an image is given as parts, whatever its role.
    """

    def needs_parts(message: Message) -> bool:
        if not isinstance(content := message["content"], str):
            return False
        is_joined = isinstance(content, TextParts) and message["role"] in roles
        return is_joined or bool(MARKER.search(content))

    return [
        message | {"content": _parts(message["content"])} if needs_parts(message) else message
        for message in messages
    ]


def _parts(content: Any) -> Any:
    if not isinstance(content, str):
        return content
    texts = content.parts if isinstance(content, TextParts) else [content]
    return [part for text in texts for part in as_parts(text)]


def _with_ids(messages: list[Message], new_id: Callable[[str, str], str]) -> list[Message]:
    """Give each call a new id, and give its result the same. Some clients reuse or omit ids."""
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    changed = []
    for message in messages:
        if "tool_calls" in message:
            unanswered.clear()
            calls = []
            for call in message["tool_calls"]:
                old = str(call.get("id", ""))
                unanswered[old].append(new := new_id(old, call["function"]["name"]))
                calls.append(call | {"id": new})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            old = str(message.get("tool_call_id", ""))
            new = unanswered[old].popleft() if unanswered[old] else new_id(old, "")
            message = message | {"tool_call_id": new}
        changed.append(message)
    return changed
