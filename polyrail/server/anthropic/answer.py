"""Writes the answers of `/v1/messages` and `/v1/messages/count_tokens`."""

import json
import math

from polyrail.server.answer import new_id
from polyrail.server.anthropic.request import MessagesBody, chat_of
from polyrail.server.blocks import Block, BlocksAnswer
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, named_event
from polyrail.server.service import Service

DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def count_tokens(service: Service, body: MessagesBody) -> Json:
    return {"input_tokens": len(service.tokenizer.encode_chat(chat_of(service, body)).ids)}


class MessagesAnswer(BlocksAnswer):
    def __init__(self, service: Service, body: MessagesBody) -> None:
        if body.thinking and body.thinking.display == "omitted":
            body.include_reasoning = False
        params = body.params(stop=body.stop_sequences or body.stop)
        super().__init__(service, body, chat_of(service, body), params)
        self._id, self._model = new_id("msg_"), service.model
        self._call_id = new_id("toolu_")

    def opening(self) -> bytes:
        return named_event("message_start", {"message": self.finished()})

    def block_start(self, block: Block) -> bytes:
        start = {"index": block.index, "content_block": self._content(block)}
        return named_event("content_block_start", start)

    def block_delta(self, block: Block, text: str) -> bytes:
        kind, key = DELTAS[block.kind]
        delta = {"index": block.index, "delta": {"type": kind, key: text}}
        return named_event("content_block_delta", delta)

    def block_stop(self, block: Block) -> bytes:
        return named_event("content_block_stop", {"index": block.index})

    def ending(self) -> bytes:
        last = named_event("message_delta", {"delta": self._stop(), "usage": self._usage()})
        return last + named_event("message_stop", {})

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error.anthropic_body())

    def finished(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._content, self.blocks)),
            **self._stop(),
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        # A number that overflows a float would be written as Infinity, which is not JSON.
        arguments = json.loads(block.text or "{}", parse_float=_finite_or_text)
        call_id = f"{self._call_id}{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        reason = STOP_REASONS.get(self.finish_reason or "")
        sequence = self.last_delta.stop_string if self.last_delta and reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if sequence else reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
        }


def _finite_or_text(number: str) -> float | str:
    return value if math.isfinite(value := float(number)) else number
