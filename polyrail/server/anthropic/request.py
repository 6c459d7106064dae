"""Translates a request to `/v1/messages` into a `Chat`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from polyrail import Chat
from polyrail.server.blocks import BlocksBody
from polyrail.server.bodies import CONVERSATION, Content, Object, Stops, Strict
from polyrail.server.chat_turn import as_chat
from polyrail.server.errors import ApiError
from polyrail.server.service import Service
from polyrail.text.replies.samples import THINKING_ON

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class AnthropicMessage(Strict):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class OutputConfig(Strict):
    effort: str | None = None
    format: Object | None = None


class MessagesBody(BlocksBody):
    messages: Annotated[list[AnthropicMessage], CONVERSATION]
    system: Content = None
    stop_sequences: Stops | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Object | None = None
    context_management: Object | None = None

    def wanted_format(self) -> Object | None:
        in_config = self.output_config.format if self.output_config else None
        return in_config or self.output_format or self.response_format


def chat_of(service: Service, body: MessagesBody) -> Chat:
    _check_context_management(body.context_management or {})
    messages = [{"role": "system", "content": body.system}] if body.system else []
    for place, message in enumerate(body.messages):
        messages += _messages(message, f"messages[{place}]")
    choice = body.tool_choice or ToolChoice(type="auto")
    thinking = body.thinking.type if body.thinking else None
    effort = body.output_config.effort if body.output_config else None
    return as_chat(
        service,
        body,
        messages,
        tools=[_tool(tool, f"tools[{place}]") for place, tool in enumerate(body.tools or ())],
        tool_choice=TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        template_kwargs={} if thinking in (None, "disabled") else THINKING_ON,
        reasoning_effort="none" if thinking == "disabled" else effort,
        reasoning_budget=body.thinking.budget_tokens if body.thinking else None,
    )


def _messages(message: AnthropicMessage, name: str) -> Iterator[dict[str, Any]]:
    """Each tool result becomes a message of its own, before the rest of the user's."""
    if not isinstance(message.content, list):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls, has_results = [], [], False
    for block in message.content:
        match message.role, block:
            case "assistant", {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id", ""), "type": "function", "function": function})
            case "user", {"type": "tool_result"}:
                has_results = True
                yield _result(block)
            case ("assistant", {"type": "thinking"}) | (_, {"type": "text" | "image"}):
                parts.append(block)
            case _:
                kind = f"{block.get('type')!r:.60}"
                raise ApiError(
                    400, f"{name} has a block of type {kind}, which cannot be read.", name
                )
    if parts or not has_results:
        yield {"role": message.role, "content": parts, "tool_calls": calls}


def _result(block: Object) -> dict[str, Any]:
    content = block.get("content")
    if block.get("is_error"):  # No template has a place for the flag.
        content = ["Error:", *(content if isinstance(content, list) else [content or ""])]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _tool(tool: Object, name: str) -> Object:
    if tool.get("type") not in (None, "custom"):
        message = (
            f"{name} is of type {tool['type']!r:.60}. Only a tool with an input_schema can be used."
        )
        raise ApiError(400, message, name)
    keys = {
        "name": "name",
        "description": "description",
        "input_schema": "parameters",
        "strict": "strict",
    }
    function = {ours: tool[theirs] for theirs, ours in keys.items() if tool.get(theirs) is not None}
    return {"type": "function", "function": function}


def _check_context_management(settings: Object) -> None:
    """Which past thoughts a prompt keeps is up to the chat template, so that edit is accepted."""
    edits = settings.get("edits") or []
    for edit in edits if isinstance(edits, list) else [edits]:
        if not (isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")):
            message = "context_management can only clear thinking. Use truncate for the rest."
            raise ApiError(400, message, "context_management")
