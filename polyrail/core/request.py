"""A request while it runs: its outputs so far, and when each of them ends."""

from copy import copy
from typing import NamedTuple, Self

from polyrail.core.beams import BeamSearch, Hypothesis, Ranking, Regroup
from polyrail.core.outputs import Delta, FinishReason, Output, RequestOutput
from polyrail.core.rules import Rules
from polyrail.core.sequence import Group, Sequence
from polyrail.errors import PolyrailError, RequestError
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.ops import NO_TOKEN
from polyrail.text.spec import Encoded
from polyrail.text.stream import TextStream
from polyrail.text.tokenizer import Tokenizer


class Picks(NamedTuple):
    """What a step found for the sequences that it ran to their ends."""

    tokens: dict[Sequence, int]
    rankings: dict[Sequence, Ranking]


class Request:
    def __init__(
        self,
        prompt: Encoded,
        layout: PromptInputs,
        rules: Rules,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        width: int,
    ) -> None:
        """`width` is how many of its draws can run together."""
        self.prompt, self.truncated = prompt.ids, prompt.truncated
        self.annotations, self.layout = prompt.annotations, layout
        self.params = params = rules.params
        self.choices = [Choice(index, layout.tokens, rules, tokenizer) for index in range(params.n)]
        self.choice_of = {choice.sequence: choice for choice in self.choices}
        self.search: BeamSearch | None = None
        """While there is one, the choices are empty."""
        if (beams := params.num_beams or 1) > 1:
            root, text = Sequence(layout.tokens.copy()), None
            if tokenizer and params.stop:
                text = TextStream(tokenizer, layout.tokens, params.stop)
            self.search = BeamSearch(rules, root, text, vocab_size)
            self.groups = [Group([root], layout, grows_to=beams)]
        else:
            draws, starts = list(self.choice_of), range(0, params.n, width)
            self.groups = [Group(draws[at : at + width], layout) for at in starts]
        self.prompt_logprobs: list[float | None] | None = None
        self.prompt_top_logprobs: list[dict[int, float] | None] | None = None
        if params.prompt_logprobs:
            self.prompt_logprobs, self.groups[0].logits_from = [None], 0
            self.prompt_top_logprobs = None if params.logprobs is None else [None]
        self.error: PolyrailError | None = None

    @property
    def finished(self) -> bool:
        return self.error is not None or all(choice.finish_reason for choice in self.choices)

    def advance(self, group: Group, picks: Picks, regroup: Regroup) -> None:
        """Makes each of a group's sequences a token longer, and lets go of those that end."""
        if (search := self.search) is None:
            for sequence in group.sequences:
                if not (choice := self.choice_of[sequence]).finish_reason:  # a draft may end it
                    choice.append(picks.tokens[sequence])
            going = [one for one in group.sequences if not self.choice_of[one].finish_reason]
            if len(going) < len(group.sequences):
                regroup(going)
            return
        search.advance([picks.rankings[sequence] for sequence in group.sequences], regroup)
        if not search.beams:
            best, self.search = search.best(), None
            del self.choices[len(best) :]
            for choice, hypothesis in zip(self.choices, best, strict=True):
                choice.become(hypothesis)

    def take_deltas(self) -> list[Delta]:
        return [delta for choice in self.choices if (delta := choice.take_delta())]

    def result(self) -> RequestOutput:
        if self.error is not None:
            raise self.error
        return RequestOutput(
            prompt_token_ids=self.prompt,
            outputs=[choice.output() for choice in self.choices],
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            truncated=self.truncated,
        )


class Choice:
    """One of a request's `n` outputs."""

    def __init__(
        self, index: int, prompt: list[int], rules: Rules, tokenizer: Tokenizer | None
    ) -> None:
        self.index = index
        self.rules = rules
        self.params = params = rules.params
        self.sequence = Sequence(prompt.copy())
        self.guide = rules.guides() if rules.guides else None
        self.generated: list[int] = []
        self.token_logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason: FinishReason | None = None
        self.score: float | None = None
        self._text = tokenizer and TextStream(tokenizer, prompt, params.stop or ())
        self._pieces: list[str] = []  # the text that each generated token released
        self._taken = 0

    def supposing(self, *tokens: int) -> Self:
        """A stand-in to draw for, as if these came next. It has the same blocks, and no text."""
        twin = copy(self)
        twin.sequence = Sequence([*self.sequence.tokens, *tokens], blocks=self.sequence.blocks)
        twin.generated = [*self.generated, *tokens]
        twin.token_logprobs, twin.top_logprobs, twin._pieces, twin._text = [], [], [], None
        return twin

    def become(self, hypothesis: Hypothesis) -> None:
        self.score = hypothesis.score
        for beam in hypothesis.beam.path():
            self.append(beam.token)
            if beam.logprob is not None:
                self.token_logprobs.append(beam.logprob)
                self.top_logprobs.append(dict(beam.best or {}))

    def append(self, token: int) -> None:
        if token == NO_TOKEN:
            cause = "all are banned, or the model's logits are not finite (try dtype float32)"
            cause = (self.guide and self.guide.failure) or cause
            raise RequestError(f"No token can be chosen: {cause}.")
        self.sequence.tokens.append(token)
        self.generated.append(token)
        piece = ""
        if token in self.rules.stop_ids:
            self.finish_reason = "stop"
        elif self._text:
            piece = self._text.push(token, self.rules.may_stop(len(self.generated)))
            self.finish_reason = "stop" if self._text.stopped else None
        if self.guide and not self.finish_reason and self.guide.is_complete(self.generated):
            self.finish_reason = "stop"
        if self.finish_reason is None and len(self.generated) == self.rules.room:
            self.finish_reason = "length"
        if self.finish_reason and self._text:
            piece += self._text.finish()
        self._pieces.append(piece)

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
        )
