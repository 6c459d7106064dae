"""The host's part of beam search: which beams go on, which finish, and when to give up.

With one group and no diversity, the rules are those of transformers.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from polyrail.core.sampling.resolved_params import ResolvedParams
from polyrail.core.sampling.state import SamplingState
from polyrail.core.scheduling.sequence import Sequence
from polyrail.errors import RequestError
from polyrail.text.stream import TextStream

ForkSequences = Callable[[list[Sequence]], list[Sequence]]
"""Replaces a request's sequences with one child for each of the given parents."""


class Ranking(NamedTuple):
    """One beam's best next tokens, best first."""

    tokens: list[int]
    scores: list[float]
    """Log-probabilities, after the temperature, penalties and bans."""
    logprobs: list[float] | None = None
    """From the model's own distribution."""
    best: dict[int, float] | None = None


@dataclass(eq=False, slots=True)
class Beam:
    """An output so far, as its last token and its parent. Beams share their history."""

    state: SamplingState
    text: TextStream | None
    """Kept only to find stop strings."""
    total: float = 0
    parent: "Beam | None" = None
    token: int = 0
    logprob: float | None = None
    best: dict[int, float] | None = None

    def path(self) -> list["Beam"]:
        path, beam = [], self
        while beam.parent is not None:
            path.append(beam)
            beam = beam.parent
        return path[::-1]


class Hypothesis(NamedTuple):
    score: float
    beam: Beam


@dataclass
class BeamGroup:
    """Beams that compete with one another."""

    live: list[Beam]
    finished: list[Hypothesis] = field(default_factory=list)
    """The best so far, best first."""


class BeamSearch:
    def __init__(self, params: ResolvedParams, sequence: Sequence, text: TextStream | None) -> None:
        self.params, asked = params, params.asked
        beams, groups = asked.num_beams or 1, asked.num_beam_groups or 1
        self._width = width = beams // groups
        rate = asked.diversity_rate or 0
        self._sibling_rate = rate if groups == 1 else 0
        self._hamming_rate = rate if groups > 1 else 0
        self._exponent = 1 if asked.length_penalty is None else asked.length_penalty
        self._gnmt = asked.length_penalty_form == "gnmt"

        self._considered = max(2, 1 + len(params.stop_ids)) * width
        enough = self._considered if text else width + len(params.stop_ids)
        self.num_candidates = min(enough + beams - width, params.vocab_size)
        """A beam's tokens below this rank cannot be picked, whatever ends or is penalised."""

        self.beams = [Beam(SamplingState(params, sequence), text)]
        """The live ones, in the order of the request's sequences."""
        self._groups = [BeamGroup(self.beams) for _ in range(groups)]
        self._length = 0

    def advance(self, rankings: list[Ranking], fork_sequences: ForkSequences) -> None:
        """Replaces the beams with their best extensions. The search is over when none is left."""
        forced = self.params.forced.get(self._length)
        if forced is not None:
            rankings = [one._replace(tokens=[forced], scores=[0]) for one in rankings]
        if any(math.isnan(one.scores[0]) for one in rankings):
            raise RequestError("The model's logits are not finite. Try dtype float32.")
        ranking_of = dict(zip(self.beams, rankings, strict=True))
        self._length += 1

        taken: Counter[int] = Counter()
        for group in self._groups:
            if group.live:
                self._extend(group, ranking_of, taken)
                if self._hamming_rate and forced is None:
                    taken.update(beam.token for beam in group.live)
                if self._is_done(group):
                    group.live = []

        self.beams = [beam for group in self._groups for beam in group.live]
        # To end the search here would let the cache's size decide the winner.
        if self.beams and self._length == self.params.max_output:
            raise RequestError(
                f"The search is not over after {self._length} tokens, and the KV cache has no room "
                "for more. Set max_tokens to at most that, lower num_beams, or raise "
                "kv_cache_memory or num_blocks."
            )
        sequences = fork_sequences([beam.state.sequence for beam in self.beams])
        for beam, sequence in zip(self.beams, sequences, strict=True):
            if sequence is not beam.state.sequence:
                beam.state = beam.state.fork(sequence)
            sequence.tokens.append(beam.token)

    def best(self) -> list[Hypothesis]:
        """The `n` best, unless bans and forced tokens allow fewer."""
        finished = [one for group in self._groups for one in group.finished]
        if not finished:
            raise RequestError("No token can be chosen: all are banned.")
        return sorted(finished, key=_best_first)[: self.params.asked.n]

    def _extend(
        self, group: BeamGroup, ranking_of: dict[Beam, Ranking], taken: Mapping[int, int]
    ) -> None:
        at_limit = self._length == self.params.asked.max_tokens
        live = []
        children = self._children(group.live, ranking_of, taken)
        for rank, beam in enumerate(islice(children, self._considered)):
            stop_id = beam.token in self.params.stop_ids
            stops = stop_id or self._completes_stop_string(beam)
            if (stops or at_limit) and rank < self._width:
                score = self._score(beam.total, self._length - (stop_id and self._gnmt))
                group.finished.append(Hypothesis(score, beam))
            if not stops:
                live.append(beam)
                if len(live) == self._width:
                    break
        group.live = live
        group.finished = sorted(group.finished, key=_best_first)[: self._width]

    def _children(
        self, parents: list[Beam], ranking_of: dict[Beam, Ranking], taken: Mapping[int, int]
    ) -> Iterator[Beam]:
        """Best first. The Hamming penalty stays in the total, and the sibling penalty does not."""
        candidates = []
        for index, parent in enumerate(parents):
            tokens, scores, _, _ = ranking_of[parent]
            for rank, score in enumerate(scores):
                if score == -math.inf:
                    break
                total = parent.total + score
                if taken:
                    total -= self._hamming_rate * taken.get(tokens[rank], 0)
                candidates.append((self._sibling_rate * rank - total, index, rank, total))
        for _, index, rank, total in sorted(candidates):
            parent = parents[index]
            tokens, _, logprobs, best = ranking_of[parent]
            logprob = logprobs[rank] if logprobs else None
            yield Beam(parent.state, parent.text, total, parent, tokens[rank], logprob, best)

    def _completes_stop_string(self, beam: Beam) -> bool:
        if beam.text is None:
            return False
        beam.text = beam.text.fork()
        beam.text.push(beam.token, self.params.may_stop(self._length))
        return beam.text.stopped

    def _is_done(self, group: BeamGroup) -> bool:
        params = self.params.asked
        if not group.live or self._length == params.max_tokens:
            return True
        if len(group.finished) < self._width:
            return False
        if params.early_stopping is True:
            return True
        hopeful = params.early_stopping == "never" and self._exponent > 0
        length = (params.max_tokens or 0) if hopeful else self._length
        best_total = max(beam.total for beam in group.live)
        return self._score(best_total, length) <= group.finished[-1].score

    def _score(self, total: float, length: int) -> float:
        return total / math.pow((5 + length) / 6 if self._gnmt else length, self._exponent)


def _best_first(hypothesis: Hypothesis) -> float:
    return -hypothesis.score
