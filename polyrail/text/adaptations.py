"""Ways to reshape a conversation that its template would refuse, or would drop a part of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from polyrail.text.image_parts import image_numbers, marker, without_images
from polyrail.text.messages import Message
from polyrail.text.replies.format import ReplyFormat
from polyrail.text.tools_as_text import tools_as_text

INSTRUCTION_ROLES = ("system", "developer")
RESULT_ROLES = ("ipython", "observation", "function")
"""Other names for the role `tool`."""


@dataclass(frozen=True)
class History:
    messages: list[Message]
    tools: Sequence[Mapping[str, Any]]
    reply_format: ReplyFormat


Adaptation = Callable[[History], History]


def _of_messages(change: Callable[[History], Iterator[Message] | list[Message]]) -> Adaptation:
    return lambda history: replace(history, messages=list(change(history)))


@_of_messages
def developer_as_system(history: History) -> Iterator[Message]:
    for message in history.messages:
        yield message | {"role": "system"} if message["role"] == "developer" else message


@_of_messages
def results_as_tool(history: History) -> Iterator[Message]:
    for message in history.messages:
        yield message | {"role": "tool"} if message["role"] in RESULT_ROLES else message


@_of_messages
def images_as_users(history: History) -> Iterator[Message]:
    """The images of instructions or of tool results follow those, in a message of the user's."""
    for role, run in groupby(history.messages, lambda message: message["role"]):
        moved = ""
        for message in run:
            if role != "user" and (numbers := image_numbers(message["content"])):
                moved += "".join(map(marker, numbers))
                message = message | {"content": without_images(message["content"])}
            yield message
        if moved:
            yield {"role": "user", "content": moved}


@_of_messages
def calls_with_every_field(history: History) -> Iterator[Message]:
    """Fill in each call's type and id, and each result's id and name."""
    unanswered: list[Message] = []
    for place, message in enumerate(history.messages):
        if calls := message.get("tool_calls"):
            unanswered = [
                {"type": "function", "id": f"call{place}x{index}"} | call
                for index, call in enumerate(calls)
            ]
            message = message | {"tool_calls": unanswered.copy()}
        elif message["role"] == "tool" and unanswered:
            ids, wanted = [call["id"] for call in unanswered], message.get("tool_call_id")
            call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        yield message


def tools_with_every_field(history: History) -> History:
    """Templates that turn a schema into prose or code fail on the keywords that it may omit."""

    def schema(given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        filled = {"description": ""} | {**given}
        if filled.get("type") == "array":
            filled["items"] = schema(given.get("items", {}))
        if filled.get("type") == "object":
            listed = given.get("properties")
            listed = listed if isinstance(listed, Mapping) else {}
            filled["properties"] = {key: schema(one) for key, one in listed.items()}
            filled = {"required": [], "additionalProperties": {}} | filled
        return filled

    def tool(function: Mapping[str, Any]) -> Mapping[str, Any]:
        parameters = schema({"type": "object", **(function.get("parameters") or {})})
        filled = {"description": function.get("description") or "", "parameters": parameters}
        return {"type": "function", "function": {**function, **filled}}

    return replace(history, tools=[tool(one["function"]) for one in history.tools])


@_of_messages
def one_system_message(history: History) -> Iterator[Message]:
    """Instructions that come later stay in their place, as the user's."""
    runs = groupby(history.messages, lambda message: message["role"] in INSTRUCTION_ROLES)
    for place, (are_instructions, run) in enumerate(runs):
        if are_instructions:
            yield _joined(list(run)) | {"role": "user" if place else "system"}
        else:
            yield from run


@_of_messages
def system_as_user(history: History) -> Iterator[Message]:
    first, *others = history.messages
    if first["role"] == "system":
        question = [others.pop(0)] if others and others[0]["role"] == "user" else []
        first = _joined([first, *question]) | {"role": "user"}
    yield from (first, *others)


@_of_messages
def text_before_calls(history: History) -> Iterator[Message]:
    for message in history.messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": message["role"], "content": message["content"]}
            message = message | {"content": ""}
        yield message


@_of_messages
def one_call_in_each_turn(history: History) -> Iterator[Message]:
    """Each call gets a message of its own, which its result follows."""
    messages, place = history.messages, 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while place < len(messages) and messages[place]["role"] == "tool":
            results.append(messages[place])
            place += 1
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else message) | {
                "tool_calls": [call]
            }
            yield from results[index : index + 1]
        yield from results[len(calls) :]


@_of_messages
def calls_as_text(history: History) -> list[Message]:
    return tools_as_text(history.reply_format).with_calls(history.messages)


@_of_messages
def alternating_roles(history: History) -> Iterator[Message]:
    """Join the messages that one side sends in a row, and add an empty turn where one is due."""
    previous = "system"
    runs = groupby(history.messages, lambda message: (message["role"], "tool_calls" in message))
    for (role, has_calls), run in runs:
        if (previous, role) in (("system", "assistant"), ("tool", "user")):
            yield {"role": "user" if role == "assistant" else "assistant", "content": ""}
        yield from run if has_calls or role == "tool" else [_joined(list(run))]
        previous = role


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    texts = filter(None, (message["content"] for message in messages))
    return messages[-1] | {"content": "\n\n".join(texts)}


GENTLEST_FIRST = (
    developer_as_system,
    results_as_tool,
    images_as_users,
    calls_with_every_field,
    tools_with_every_field,
    one_system_message,
    text_before_calls,
    one_call_in_each_turn,
    alternating_roles,
    system_as_user,
    calls_as_text,
)


def adapted(history: History, adaptations: Sequence[Adaptation]) -> History:
    # Roles are made to alternate last, because the other adaptations add messages.
    for adapt in sorted(adaptations, key=lambda one: one is alternating_roles):
        history = adapt(history)
    return history


def fewest_adaptations(
    history: History, is_whole: Callable[[History], bool]
) -> list[Adaptation] | None:
    """Add adaptations until the template renders all of the history, and drop the needless ones.

    So a conversation that the template takes as it is stays as it is. Returns None if none do.
    """
    tried: list[tuple[History, bool]] = []

    def suffice(adaptations: Sequence[Adaptation]) -> bool:
        candidate = adapted(history, adaptations)
        if not any(candidate == earlier for earlier, _ in tried):  # Most change nothing.
            tried.append((candidate, is_whole(candidate)))
        return next(outcome for earlier, outcome in tried if earlier == candidate)

    for count in range(len(GENTLEST_FIRST) + 1):
        if suffice(chosen := list(GENTLEST_FIRST[:count])):
            for adaptation in reversed(chosen[:-1]):
                if suffice(others := [one for one in chosen if one is not adaptation]):
                    chosen = others
            return chosen
    return None
