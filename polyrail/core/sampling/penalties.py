"""Keeps the device's token counts up to date, by sending each sequence's new tokens only."""

from collections.abc import Sequence
from dataclasses import dataclass

from polyrail.core.execution.records import PenaltyInput
from polyrail.core.sampling.state import Row, SamplingState

IN_PROMPT, IN_OUTPUT = 1, 2
"""What `ops.ApplyPenalties` adds to a token's entry."""
NO_PENALTIES = (0, 1, 0, 0)


@dataclass(eq=False, slots=True)
class Slot:
    """A row of the device's table of counts."""

    index: int
    num_counted: int
    settings: tuple[float, ...]


class PenaltyTracker:
    def __init__(self) -> None:
        self._slots: dict[SamplingState, Slot] = {}
        self._free: list[int] = []
        self._num_slots = 0

    def update(self, rows: Sequence[Row]) -> PenaltyInput:
        """The result must reach the device, in the order of these calls."""
        step = PenaltyInput(0, [], [], [])
        slots = [None if draft else self._slots.get(state) for state, draft in rows]
        if not all(slots):
            self._assign_slots(rows, slots, step)
        additions, settings = step.additions, step.settings
        for (state, draft), slot in zip(rows, slots, strict=True):
            if slot is None:
                settings.append(NO_PENALTIES)
                continue
            settings.append(slot.settings)
            tokens = state.sequence.tokens
            while slot.num_counted < len(tokens):
                additions += slot.index, tokens[slot.num_counted], IN_OUTPUT
                slot.num_counted += 1
            if draft:  # a draft's row has a copy of the counts, for this step only
                additions += (x for token in draft for x in (slot.index, token, IN_OUTPUT))
                self._free.append(slot.index)
        step.num_slots = self._num_slots
        return step

    def _assign_slots(
        self, rows: Sequence[Row], slots: list[Slot | None], step: PenaltyInput
    ) -> None:
        ended = [state for state in self._slots if not state.sequence.block_tables]
        self._free += (self._slots.pop(state).index for state in ended)
        assigned = {}
        for row, (state, draft) in enumerate(rows):
            if slots[row] or not (penalties := state.params.penalties):
                continue
            index = self._free.pop() if self._free else self._num_slots
            self._num_slots = max(self._num_slots, index + 1)
            source, state.forked_from = self._slots.get(state.forked_from or state), None
            num_counted = source.num_counted if source else state.params.prompt_length
            slots[row] = slot = Slot(index, num_counted, (index, *penalties))
            step.copies += source.index if source else -1, index
            if not source and penalties[0] != 1:  # only the repetition penalty sees the prompt
                prompt = set(state.sequence.tokens[:num_counted])
                step.additions += (x for token in prompt for x in (index, token, IN_PROMPT))
            if not draft:
                assigned[state] = slot
        # Only now, since the device makes all the copies before any of the additions.
        self._slots |= assigned
