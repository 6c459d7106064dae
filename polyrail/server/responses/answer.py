"""Writes the answers of `/v1/responses` and `/v1/responses/input_tokens`."""

import json
import time
from itertools import count

from polyrail.server.answer import new_id
from polyrail.server.blocks import Block, BlocksAnswer
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, as_json, named_event
from polyrail.server.responses.request import ResponsesBody, chat_of, items_of
from polyrail.server.responses.tools import CUSTOM_INPUT, flattened
from polyrail.server.service import Service

TEXT_EVENTS = {"thought": "reasoning_text", "text": "output_text"}


def count_input_tokens(service: Service, body: ResponsesBody) -> Json:
    ids = service.tokenizer.encode_chat(chat_of(service, body, items_of(service, body))).ids
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


class ResponsesAnswer(BlocksAnswer):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        params = body.params(
            max_tokens=body.max_output_tokens or body.max_tokens,
            truncate="left" if body.truncation == "auto" else vars(body)["truncate"],
        )
        items = items_of(service, body)
        super().__init__(service, body, chat_of(service, body, items), params)
        self._tools = {tool.function["name"]: tool for tool in flattened(body.tools or [])}
        self._store = service.responses
        self._items = None if body.store is False else as_json(items)
        self._suffix, self._numbers = new_id(""), count()
        self._settings = _settings(body) | {"id": f"resp_{self._suffix}", "model": service.model}

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def block_start(self, block: Block) -> bytes:
        item: Json = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        part, empty = item["content"][0], item | {"content": ()}
        added = self._event("output_item.added", output_index=block.index, item=empty)
        return added + self._part_event("content_part.added", block, part=part)

    def block_delta(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._part_event(
                f"{TEXT_EVENTS[block.kind]}.delta", block, delta=text, logprobs=[]
            )
        if self._tools[block.name].is_custom:  # Its text is sent whole, once it is unescaped.
            return b""
        return self._item_event("function_call_arguments.delta", block, delta=text)

    def block_stop(self, block: Block) -> bytes:
        item, text = self._item(block), block.text
        if block.kind != "call":
            done = self._part_event(
                f"{TEXT_EVENTS[block.kind]}.done", block, text=text, logprobs=[]
            )
            done += self._part_event("content_part.done", block, part=item["content"][0])
        elif "input" in item:
            done = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            done += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            done = self._item_event(
                "function_call_arguments.done", block, name=item["name"], arguments=text
            )
        return done + self._event("output_item.done", output_index=block.index, item=item)

    def ending(self) -> bytes:
        response = self.finished()
        return self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return self._event("failed", response=response)

    def finished(self) -> Json:
        is_cut = self.finish_reason == "length"
        response = self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.turn.reasoning_tokens},
                "total_tokens": self.prompt_tokens + self.completion_tokens,
            },
        }
        if self._items is not None:
            self._store.add(response, self._items)
        return response

    def _response(self, status: str) -> Json:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        return (
            self._settings
            | unset
            | {"status": status, "output": list(map(self._item, self.blocks))}
        )

    def _item(self, block: Block) -> Json:
        item: Json = {
            "id": self._item_id(block),
            "status": "completed" if block.is_complete else "incomplete",
        }
        if block.kind == "thought":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tools[block.name]
        item |= {"call_id": f"call_{self._suffix}{block.index}", "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if not tool.is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        arguments = json.loads(block.text) if block.pieces and block.is_complete else {}
        return item | {"type": "custom_tool_call", "input": str(arguments.get(CUSTOM_INPUT, ""))}

    def _item_id(self, block: Block) -> str:
        prefix = {"thought": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._suffix}{block.index}"

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(f"response.{name}", {"sequence_number": next(self._numbers), **fields})

    def _item_event(self, name: str, block: Block, /, **fields: object) -> bytes:
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _part_event(self, name: str, block: Block, /, **fields: object) -> bytes:
        return self._item_event(name, block, content_index=0, **fields)


def _settings(body: ResponsesBody) -> Json:
    """A response repeats what its request asked for."""
    repeated = "instructions", "max_output_tokens", "previous_response_id", "temperature", "top_p"
    return {name: getattr(body, name) for name in repeated} | {
        "object": "response",
        "created_at": int(time.time()),
        "metadata": body.metadata or {},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "reasoning": body.reasoning if isinstance(body.reasoning, dict) else None,
        "store": body.store is not False,
        "text": {"format": (body.text and body.text.format) or {"type": "text"}},
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
        "truncation": body.truncation or "disabled",
    }
