"""Translates a request to `/v1/responses` into a `Chat`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from polyrail import Chat
from polyrail.server.blocks import BlocksBody
from polyrail.server.bodies import Object, Objects, OpenAiChatFields, Strict, expecting
from polyrail.server.chat_turn import as_openai_chat
from polyrail.server.errors import ApiError
from polyrail.server.options import MAX_MESSAGES
from polyrail.server.responses.tools import CUSTOM_INPUT, as_tool_choice, flat_name, flattened
from polyrail.server.service import Service

Message = dict[str, Any]
MOST_ITEMS = 3 * MAX_MESSAGES
ROLES = ("user", "assistant", "system", "developer")


class TextConfig(Strict):
    format: Object | None = None
    verbosity: Annotated[
        Literal["medium"] | None, expecting("medium, as no other is supported")
    ] = None


class ResponsesBody(BlocksBody, OpenAiChatFields):
    input: Annotated[str | Objects | None, expecting("a string or a list of items")] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: TextConfig | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Object | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[Literal[0] | None, expecting("0. Use /v1/chat/completions")] = None
    prompt: Annotated[None, expecting("left out, as prompts are not stored here")] = None

    def wanted_format(self) -> Object | None:
        match self.text.format if self.text else None:
            case {"type": "json_schema"} as wanted:
                return {"type": "json_schema", "json_schema": wanted}
            case wanted:
                return wanted or self.response_format


def items_of(service: Service, body: ResponsesBody) -> list[Object]:
    """Return the whole conversation, with what the store has for the ids in it."""
    if "message.output_text.logprobs" in (body.include or ()):
        raise ApiError(400, "include cannot have logprobs. Use /v1/chat/completions.", "include")
    store, previous = service.responses, body.previous_response_id
    items = store.conversation(previous) if previous else []
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not (items or given):
        raise ApiError(400, "input is missing or empty. Give a string or a list of items.", "input")
    if len(given or ()) > MOST_ITEMS:
        raise ApiError(400, f"input may have {MOST_ITEMS:,} items. Send fewer.", "input")
    for item in given or ():
        is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
        items.append(store.item(str(item.get("id"))) if is_reference else item)
    return items


def chat_of(service: Service, body: ResponsesBody, items: list[Object]) -> Chat:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for place, item in enumerate(items):
        _add(messages, item, place)
    tools = [
        {"type": "function", "function": tool.function} for tool in flattened(body.tools or [])
    ]
    # In this API, a last message of the assistant's is history, and not a start to continue from.
    starts_turn = not body.continue_final_message and body.add_generation_prompt is not False
    return as_openai_chat(
        service,
        body,
        messages,
        tools=tools,
        tool_choice=as_tool_choice(body.tool_choice),
        add_generation_prompt=starts_turn,
    )


def _add(messages: list[Message], item: Object, place: int) -> None:
    """A thought, a text and calls are items of their own here, and one message in a template."""
    match item.get("type") or "message", item:
        case "message", {"role": "assistant"}:
            # Text after a call joins its message, or it would part the call from its result.
            has_calls = bool(messages) and "tool_calls" in messages[-1]
            reply = _reply(messages, without=() if has_calls else ("content",))
            content = item.get("content")
            reply["content"] = [
                *reply.get("content", ()),
                *(content if isinstance(content, list) else [content]),
            ]
        case "message", {"role": role} if role in ROLES:
            messages.append({"role": role, "content": item.get("content")})
        case "reasoning", _:
            if thought := _thought(item):
                reply = _reply(messages, without=("reasoning_content", "content", "tool_calls"))
                reply["reasoning_content"] = thought
        case "function_call" | "custom_tool_call" as kind, _:
            is_custom = kind == "custom_tool_call"
            arguments = {CUSTOM_INPUT: item.get("input")} if is_custom else item.get("arguments")
            function = {
                "name": flat_name(item.get("name"), item.get("namespace")),
                "arguments": arguments,
            }
            call = {"id": item.get("call_id", ""), "type": "function", "function": function}
            _reply(messages, without=()).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output", _:
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", **result})
        case kind, _:
            raise ApiError(
                400,
                f"Item {place} has the type {kind!r:.60} and the role {item.get('role')!r:.60}. "
                "Only messages, reasoning, calls and their outputs can be read.",
                "input",
            )


def _reply(messages: list[Message], without: tuple[str, ...]) -> Message:
    """Return the assistant's last message if it has none of these keys, or else a new one."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or any(key in last for key in without):
        messages.append({"role": "assistant"})
    return messages[-1]


def _thought(item: Object) -> str:
    parts = item.get("content") or item.get("summary")
    texts = (
        (part.get("text") for part in parts if isinstance(part, dict))
        if isinstance(parts, list)
        else ()
    )
    return "\n".join(text for text in texts if isinstance(text, str))
