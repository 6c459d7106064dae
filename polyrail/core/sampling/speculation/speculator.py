"""Adds draft tokens to the rows that a step has to spare, and adapts how many each sequence gets.

The model samples after each draft token exactly as it would without speculation, and a draft token
is accepted only if it is the token that was sampled before it. So the output never changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from weakref import WeakKeyDictionary

from polyrail.core.sampling.speculation.drafter import Draft, Drafter
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import ScheduledStep, Sequence, count_matching

MAX_DRAFT_LENGTH = 7
MAX_PAUSE = 32


@dataclass
class DraftLength:
    """Drafts grow while they are accepted. While they are all rejected, pauses grow instead."""

    length: int = 2
    pause: int = 0
    """Steps to go before the next draft."""
    next_pause: int = 0

    def wanted(self) -> int:
        """Returns this step's draft length, and counts down a pause. Call it once a step."""
        if self.pause:
            self.pause -= 1
            return 0
        return self.length

    def update(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self.length = min(max(self.length, 2 * drafted + 1), MAX_DRAFT_LENGTH)
        else:
            self.length = max(accepted, self.length // 2, 1)
        if accepted:
            self.next_pause = 0
        else:
            self.pause = self.next_pause
            self.next_pause = min(2 * self.next_pause + 1, MAX_PAUSE)


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler, cheap_rows: int) -> None:
        self.drafter, self._scheduler = drafter, scheduler
        self._max_rows = min(cheap_rows, scheduler.max_num_tokens)
        self._lengths: WeakKeyDictionary[Sequence, DraftLength] = WeakKeyDictionary()
        self.num_drafted = self.num_accepted = 0

    def add_drafts(self, step: ScheduledStep, empty_drafts: Iterable[Draft]) -> list[Draft]:
        """Fills the step's `draft_tokens`, and returns the drafts for `commit_accepted`."""
        if (spare_rows := self._max_rows - step.num_tokens) <= 0:
            return []
        cache, drafts = self._scheduler.cache, list(filter(self._offer, empty_drafts))
        # Rows are shared evenly, but what a short draft leaves goes to the longer ones.
        for index, draft in enumerate(sorted(drafts, key=lambda draft: draft.max_tokens)):
            wanted = min(draft.max_tokens, ceil(spare_rows / (len(drafts) - index)))
            draft.max_tokens = cache.allocate_lookahead(draft.state.sequence, wanted)
            spare_rows -= draft.max_tokens
        drafts = [draft for draft in drafts if draft.max_tokens]
        self.drafter.propose(drafts)
        step.draft_tokens = {draft.state.sequence: draft.tokens for draft in drafts if draft.tokens}
        return drafts

    def commit_accepted(self, drafts: list[Draft]) -> None:
        """Call it once the sequences have the step's tokens, and before ended ones are freed."""
        for draft in drafts:
            if not (sequence := draft.state.sequence).block_tables:  # it has been aborted
                continue
            accepted = count_matching(draft.tokens, sequence.tokens[sequence.num_computed :])
            self._scheduler.commit_accepted(draft.group, sequence, accepted)
            if draft.tokens:
                self._lengths[sequence].update(len(draft.tokens), accepted)
            self.num_drafted += len(draft.tokens)
            self.num_accepted += accepted

    def _offer(self, draft: Draft) -> bool:
        sequence, params = draft.state.sequence, draft.state.params
        # Besides the draft's tokens, the step gives one of its own.
        left = params.prompt_length + params.max_output - len(sequence.tokens) - 1
        if (prompt := draft.group.prompt).when_longer:
            # A group restarts as a whole, so its sequences must reach that length together.
            is_alone = len(draft.group.sequences) == 1
            left = min(left, prompt.valid_length - len(sequence.tokens)) if is_alone else 0
        wanted = min(self._lengths.setdefault(sequence, DraftLength()).wanted(), left)
        draft.max_tokens = wanted and self.drafter.offer(draft, wanted)
        return draft.max_tokens > 0
