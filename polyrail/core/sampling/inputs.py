"""The host's part of sampling: turns each row's settings and state into a `SamplingInput`."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from polyrail.core.execution.records import GREEDY, SamplingInput
from polyrail.core.sampling.penalties import PenaltyTracker
from polyrail.core.sampling.state import Row, SamplingState

LOWEST_TEMPERATURE = 1e-6
"""Below it, a beam's float32 logits could overflow."""


class SamplingInputBuilder:
    """A builder serves one `Sampler`, since it knows what that sampler's token counts hold."""

    def __init__(self) -> None:
        self._penalties = PenaltyTracker()

    def build(self, rows: Sequence[Row], num_candidates: int = 0) -> SamplingInput:
        """With `num_candidates`, the rows are beams."""
        step = SamplingInput(num_candidates)
        settings, has_penalties = step.settings, False
        for state, draft in rows:
            params = state.params
            position = len(state.sequence.tokens) + len(draft) - params.prompt_length
            if params.is_constrained:
                _constrain(step, state, draft, position)
                if (forced := params.forced.get(position)) is not None:
                    step.forced_tokens = step.forced_tokens or [-1] * len(rows)
                    step.forced_tokens[len(settings)] = forced
            if num_candidates:
                settings.append((max(params.asked.temperature or 1, LOWEST_TEMPERATURE),))
            elif params.filters:
                # A random number with no generator behind it, so no other request can disturb it.
                digest = state.seeded_hash.copy()
                digest.update(b"%d" % position)
                settings.append((*params.filters, int.from_bytes(digest.digest()) / 2**24))
            else:
                settings.append(GREEDY)
            if params.asked.logprobs is not None:
                step.num_logprobs = max(step.num_logprobs or 0, params.asked.logprobs)
            if params.penalties:
                has_penalties = True
        if has_penalties:
            step.penalties = self._penalties.update(rows)
        step.is_greedy = settings.count(GREEDY) == len(settings)
        step.edits_logits = bool(step.edits or step.penalties or step.banned_masks)
        return step


def _constrain(
    step: SamplingInput, state: SamplingState, draft: tuple[int, ...], position: int
) -> None:
    """Adds the biases and bans of the step's next row."""
    params, tokens, row = state.params, state.sequence.tokens, len(step.settings)
    bans = {*params.banned, *params.banned_at.get(position, ())}
    if not params.may_stop(position):
        bans |= params.stop_ids
    if state.ngrams:
        bans.update(state.ngrams.banned(tokens, draft))
    biases = params.asked.logit_bias or {}
    for token in bans.union(biases):
        step.edit_places.append((row, token))
        step.edits.append((biases.get(token, 0), 1, math.inf if token in bans else 0))
    if state.matcher or params.token_masks:
        generated = [*tokens[params.prompt_length :], *draft]
        masks = [one for ban in params.token_masks if (one := ban(generated)) is not None]
        if state.matcher:
            masks.append(state.matcher.banned(generated))
        if masks:
            step.banned_masks[row] = reduce(operator.or_, masks)
