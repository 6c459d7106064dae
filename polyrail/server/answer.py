"""What the two generating routes share: the envelope around their choices, and the usage."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from polyrail import Delta, Request
from polyrail.server.bodies import GenerationBody
from polyrail.server.errors import as_json

Json = dict[str, Any]
Deltas = list[tuple[int, Delta]]
"""Each with the index of its prompt."""


def event(content: Json) -> bytes:
    return b"data: %s\n\n" % as_json(content)


class Answer(ABC):
    """Writes one response. A whole one is a stream with a single delta for each choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str, requests: list[Request]) -> None:
        self.requests, self.streamed = requests, bool(body.stream)
        self.prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self.completion_tokens = 0
        self.has_long_chunks = requests[0].search is not None
        """Whether a chunk may hold a whole beam or prompt, too much to write on the event loop."""
        self._n = body.n or 1
        self._ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if self._ends_with_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def choice(self, index: int, prompt_index: int, delta: Delta) -> Json:
        """For the choice of that `index`, which continues the prompt at `prompt_index`."""

    def whole(self, deltas: Deltas) -> bytes:
        choices = sorted(self._choices(deltas), key=lambda choice: choice["index"])
        return as_json(self._envelope | {"choices": choices, "usage": self._usage()})

    def chunks(self, deltas: Deltas) -> bytes:
        return b"".join(event(self._envelope | {"choices": [one]}) for one in self._choices(deltas))

    def ending(self) -> bytes:
        usage = event(self._envelope | {"choices": [], "usage": self._usage()})
        return (usage if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def _choices(self, deltas: Deltas) -> list[Json]:
        choices = []
        for prompt_index, delta in deltas:
            index = prompt_index * self._n + delta.index
            choices.append(choice := {"index": index, **self.choice(index, prompt_index, delta)})
            if delta.score is not None:
                choice["score"] = delta.score
        return choices

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
