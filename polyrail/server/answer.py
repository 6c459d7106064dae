"""What a route gives `GenerationResponse`, and the envelope of OpenAI's choices."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from polyrail import Delta, Request
from polyrail.core.requests.request import BaseRequest
from polyrail.server.bodies import GenerationBody
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, as_large_json, event

Deltas = list[tuple[int, Delta]]
"""Each with the index of its prompt."""

MOST_ENTRIES_ON_THE_LOOP = 200
DEPTH_OF_LOGPROBS = 5
"""An envelope holds choices, a choice holds `logprobs`, and that holds lists with a token each."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class WholeAnswer(ABC):
    """Writes one response, once its requests have finished."""

    def __init__(self, requests: Sequence[BaseRequest]) -> None:
        self.requests = requests
        self.prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self.completion_tokens = 0

    @property
    def cached_tokens(self) -> int:
        return sum(request.num_cached_tokens for request in self.requests)

    @property
    def generated_tokens(self) -> int:
        """What the engine has generated so far, whether or not it was written."""
        return 0

    @abstractmethod
    def whole(self, deltas: Deltas) -> bytes | bytearray: ...


class Answer(WholeAnswer):
    """Generated text, which can be streamed. A whole one has a single delta for each output."""

    requests: list[Request]

    def __init__(self, body: GenerationBody, requests: list[Request]) -> None:
        super().__init__(requests)
        self.streamed = bool(body.stream)
        alternatives = requests[0].params.asked.logprobs or 0
        is_wide = alternatives * body.num_outputs > MOST_ENTRIES_ON_THE_LOOP
        self.has_long_chunks = is_wide or requests[0].search is not None
        """Whether a chunk may hold a whole beam or prompt, too much to write on the event loop."""
        self._keeps_stop_string = body.include_stop_str_in_output

    @property
    def generated_tokens(self) -> int:
        return sum(len(choice.generated) for request in self.requests for choice in request.choices)

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def chunks(self, deltas: Deltas) -> bytes: ...

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last event of a stream that has failed."""

    def take_text(self, delta: Delta) -> str:
        """Count a delta's tokens, and return the text that it adds."""
        self.completion_tokens += len(delta.token_ids)
        return delta.text + (delta.stop_string or "") if self._keeps_stop_string else delta.text


class ChoicesAnswer(Answer):
    """A completion or a chat completion."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, requests: list[Request]) -> None:
        super().__init__(body, requests)
        self._n = body.n or 1
        self._ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope: Json = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if self._ends_with_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def choices(self, index: int, prompt_index: int, delta: Delta) -> Iterator[Json]:
        """For the choice of that `index`, which continues the prompt at `prompt_index`."""

    def whole(self, deltas: Deltas) -> bytearray:
        in_order = sorted(deltas, key=lambda one: (one[0], one[1].index))
        content = self._envelope | {"choices": list(self._choices(in_order))}
        return as_large_json(content | {"usage": self.usage()}, DEPTH_OF_LOGPROBS)

    def chunks(self, deltas: Deltas) -> bytes:
        chunks = (self._envelope | {"choices": [one]} for one in self._choices(deltas))
        if self.has_long_chunks:
            return b"".join(
                b"data: %s\n\n" % as_large_json(one, DEPTH_OF_LOGPROBS) for one in chunks
            )
        return b"".join(map(event, chunks))

    def ending(self) -> bytes:
        usage = event(self._envelope | {"choices": [], "usage": self.usage()})
        return (usage if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return event(error.body())

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _choices(self, deltas: Deltas) -> Iterator[Json]:
        for prompt_index, delta in deltas:
            index = prompt_index * self._n + delta.index
            score = {} if delta.score is None else {"score": delta.score}
            for choice in self.choices(index, prompt_index, delta):
                yield {"index": index, **choice, **score}
