"""`/v1/chat/completions`."""

from collections import Counter
from collections.abc import Iterator

from polyrail import Chat, Delta
from polyrail.server.answer import ChoicesAnswer
from polyrail.server.bodies import ChatBody, Messages, OpenAiChatFields
from polyrail.server.chat_turn import ChatTurn, as_openai_chat
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json
from polyrail.server.logprobs import chat_logprobs
from polyrail.server.service import Service
from polyrail.text.replies.events import Arguments, CallStart, Event, Text, Thought
from polyrail.text.replies.reply import new_call_id

THOUGHT_KEYS = ("reasoning_content", "reasoning")
"""DeepSeek's and llama.cpp's clients read the first, and vLLM's and OpenRouter's the second."""


def chat_of(service: Service, body: OpenAiChatFields, messages: Messages) -> Chat:
    return as_openai_chat(service, body, [one.model_dump(exclude_none=True) for one in messages])


class ChatCompletion(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        params = body.params(
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        self._turn = ChatTurn(service, body, chat_of(service, body, body.messages), params)
        super().__init__(body, service.model, [self._turn.request])
        self._tokenizer, self._logprobs = service.tokenizer, body.logprobs
        self._num_calls: Counter[int] = Counter()
        """For each choice that has begun."""

    def choices(self, index: int, prompt_index: int, delta: Delta) -> Iterator[Json]:
        message: Json = {}
        if index not in self._num_calls:
            self._num_calls[index], message = 0, {"role": "assistant", "content": ""}
            if (
                self.streamed
            ):  # OpenAI's client would count a first chunk's log-probabilities twice.
                yield {"delta": message, "logprobs": None, "finish_reason": None}
                message = {}
        message |= self._parts(index, self._turn.events(delta, self.take_text(delta)))
        yield {
            "delta" if self.streamed else "message": message,
            "logprobs": chat_logprobs(self._tokenizer, delta) if self._logprobs else None,
            "finish_reason": self._turn.finish_reason(delta),
        }

    def usage(self) -> Json:
        details = {"reasoning_tokens": self._turn.reasoning_tokens}
        return super().usage() | {"completion_tokens_details": details}

    def _parts(self, index: int, events: list[Event]) -> Json:
        content, thought, calls = "", "", dict[int, Json]()
        for event in events:
            match event:
                case Text(text):
                    content += text
                case Thought(text):
                    thought += text
                case CallStart(name):
                    call: Json = {"id": new_call_id(), "type": "function"}
                    calls[self._num_calls[index]] = call | {
                        "function": {"name": name, "arguments": ""}
                    }
                    self._num_calls[index] += 1
                case Arguments(text):
                    call = calls.setdefault(
                        self._num_calls[index] - 1, {"function": {"arguments": ""}}
                    )
                    call["function"]["arguments"] += text
        parts: Json = dict.fromkeys(THOUGHT_KEYS, thought) if thought else {}
        if content or calls:
            parts["content"] = content or None
        if calls:
            parts["tool_calls"] = [
                ({"index": place} if self.streamed else {}) | call for place, call in calls.items()
            ]
        return parts
