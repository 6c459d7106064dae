"""A request while it runs: its outputs so far, and when each of them ends."""

import time
from abc import ABC, abstractmethod

from polyrail.core.outputs import Delta, FinishReason, Output, RequestOutput
from polyrail.core.sampling.beam_search import BeamSearch, Hypothesis
from polyrail.core.sampling.resolved_params import ResolvedParams
from polyrail.core.sampling.state import SamplingState
from polyrail.core.scheduling.sequence import Sequence, SequenceGroup
from polyrail.errors import PolyrailError, RequestError
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.ops import NO_TOKEN
from polyrail.text.spec import Encoded
from polyrail.text.stream import TextStream
from polyrail.text.tokenizer import Tokenizer


class BaseRequest(ABC):
    """What the engine loop needs of a request, whatever its task."""

    groups: list[SequenceGroup]

    def __init__(self, encoded: Encoded, inputs: PromptInputs) -> None:
        self.encoded, self.inputs, self.prompt_token_ids = encoded, inputs, encoded.ids
        self.error: PolyrailError | None = None
        self.adapter: object = None
        """Keeps the request's adapter on the device, until the request ends."""
        self.num_cached_tokens = 0
        """The prompt's tokens that were found in the prefix cache."""
        self.queue_seconds: float | None = None
        """The time from `prepare` until the scheduler first admitted the request."""
        self._prepared_at = time.perf_counter()

    def admit(self, num_cached_tokens: int) -> None:
        """Only the first admission counts. A later one follows a preemption."""
        if self.queue_seconds is None:
            self.queue_seconds = time.perf_counter() - self._prepared_at
            self.num_cached_tokens = min(num_cached_tokens, len(self.prompt_token_ids))

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether the result is complete, or the request has failed."""

    @abstractmethod
    def result(self) -> object:
        """Raises the request's error, if it has failed."""

    def take_deltas(self) -> list[Delta]:
        return []

    def _check_succeeded(self) -> None:
        if self.error is not None:
            raise self.error
        if not self.finished:
            raise RequestError("The request has not finished: it was not run to its end.")


class Request(BaseRequest):
    """What `prepare` returns and `run` takes. It can be run once.

    `prompt_token_ids`, `max_output`, `finished`, `num_cached_tokens`, `queue_seconds` and
    `result()` are public. The rest belongs to the engine loop.
    """

    def __init__(
        self,
        encoded: Encoded,
        inputs: PromptInputs,
        params: ResolvedParams,
        tokenizer: Tokenizer | None,
        max_parallel: int,
    ) -> None:
        """If `n` exceeds `max_parallel`, the outputs are divided among several groups."""
        super().__init__(encoded, inputs)
        self.params, self.max_output = params, params.max_output
        asked, priority = params.asked, params.asked.priority or 0
        self.choices = [Choice(params, inputs.tokens, index, tokenizer) for index in range(asked.n)]
        self.choice_of = {choice.sequence: choice for choice in self.choices}
        self.search: BeamSearch | None = None
        """The choices stay empty until the search is over, and this is None again."""
        if (beams := asked.num_beams or 1) > 1:
            root, text = Sequence(inputs.tokens.copy()), None
            if tokenizer and asked.stop:
                text = TextStream(tokenizer, inputs.tokens, asked.stop)
            self.search = BeamSearch(params, root, text)
            self.groups = [SequenceGroup([root], inputs, priority, beams)]
        else:
            sequences = list(self.choice_of)
            self.groups = [
                SequenceGroup(sequences[start : start + max_parallel], inputs, priority)
                for start in range(0, asked.n, max_parallel)
            ]
        self.prompt_logprobs: list[float | None] | None = None
        self.prompt_top_logprobs: list[dict[int, float] | None] | None = None
        if asked.prompt_logprobs:
            self.prompt_logprobs, self.groups[0].logits_from = [None], 0
            self.prompt_top_logprobs = None if asked.logprobs is None else [None]

    @property
    def finished(self) -> bool:
        return self.error is not None or all(choice.finish_reason for choice in self.choices)

    def result(self) -> RequestOutput:
        self._check_succeeded()
        return RequestOutput(
            prompt_token_ids=self.prompt_token_ids,
            outputs=[choice.output() for choice in self.choices],
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            truncated=self.encoded.truncated,
        )

    def take_deltas(self) -> list[Delta]:
        if self.prompt_logprobs and len(self.prompt_logprobs) < len(self.prompt_token_ids):
            return []  # readers expect the prompt's scores with the first delta of any group
        return [delta for choice in self.choices if (delta := choice.take_delta())]


class Choice(SamplingState):
    """One of a request's `n` outputs."""

    def __init__(
        self, params: ResolvedParams, prompt: list[int], index: int, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(params, Sequence(prompt.copy()), index)
        self.generated: list[int] = []
        self.token_logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason: FinishReason | None = None
        self.score: float | None = None
        self.stop_string: str | None = None
        self._text = tokenizer and TextStream(tokenizer, prompt, params.asked.stop or ())
        self._min_tokens = params.asked.min_tokens or 0
        self._pieces: list[str] = []  # the text that each generated token released
        self._taken = 0

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            cause = "all are banned, or the model's logits are not finite (try dtype float32)"
            cause = (self.matcher and self.matcher.failure) or cause
            raise RequestError(f"No token can be chosen: {cause}.")
        params, tokens, generated = self.params, self.sequence.tokens, self.generated
        if (position := params.prompt_length + len(generated)) < len(tokens):
            tokens[position] = token  # it replaces a placeholder
        else:
            tokens.append(token)
        generated.append(token)
        piece, stops = "", token in params.stop_ids
        if not stops and (text := self._text):
            piece, stops = (
                text.push(token, len(generated) >= self._min_tokens),
                bool(text.stop_string),
            )
        stops = stops or bool(self.matcher and self.matcher.is_complete(generated))
        if stops or len(generated) == params.max_output:
            if self._text:
                piece += self._text.finish()
                self.stop_string = self._text.stop_string
            if params.check_output:
                params.check_output("".join(self._pieces) + piece, stops and not self.stop_string)
            self.finish_reason = "stop" if stops else "length"
        self._pieces.append(piece)

    def copy_hypothesis(self, hypothesis: Hypothesis) -> None:
        self.score = hypothesis.score
        for beam in hypothesis.beam.path():
            self.append(beam.token)
            if beam.logprob is not None:
                self.token_logprobs.append(beam.logprob)
                self.top_logprobs.append(dict(beam.best or {}))

    def take_delta(self) -> Delta | None:
        start, self._taken = self._taken, len(self.generated)
        if start == self._taken:
            return None
        return Delta(
            index=self.index,
            text="".join(self._pieces[start:]),
            token_ids=self.generated[start:],
            finish_reason=self.finish_reason,
            token_logprobs=self.token_logprobs[start:] or None,
            top_logprobs=self.top_logprobs[start:] or None,
            score=self.score,
            stop_string=self.stop_string,
        )

    def output(self) -> Output:
        assert self.finish_reason is not None
        return Output(
            text="".join(self._pieces),
            token_ids=self.generated,
            finish_reason=self.finish_reason,
            token_logprobs=self.token_logprobs or None,
            top_logprobs=self.top_logprobs or None,
            score=self.score,
            stop_string=self.stop_string,
        )
