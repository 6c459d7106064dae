"""What the logits processors keep for each sequence."""

from copy import copy
from hashlib import blake2b
from typing import Self

from polyrail.core.sampling.resolved_params import ResolvedParams
from polyrail.core.scheduling.sequence import Sequence


class SamplingState:
    def __init__(self, params: ResolvedParams, sequence: Sequence, index: int = 0) -> None:
        """`index` says which of the request's `n` outputs this is."""
        self.params, self.sequence, self.index = params, sequence, index
        self.seeded_hash = blake2b(f"{params.asked.seed or 0:x} {index} ".encode(), digest_size=3)
        self.matcher = params.new_matcher() if params.new_matcher else None
        self.ngrams = params.prompt_ngrams.branch() if params.prompt_ngrams else None
        self.forked_from: SamplingState | None = None
        """Set until the first step of a new beam, which copies that beam's token counts."""

    def fork(self, sequence: Sequence) -> Self:
        child = copy(self)
        child.sequence, child.ngrams = sequence, self.ngrams and self.ngrams.fork()
        child.forked_from = self if self.params.penalties else None
        return child


Row = tuple[SamplingState, tuple[int, ...]]
"""A row of logits: the sequence that it continues, and the draft tokens that come in between."""
