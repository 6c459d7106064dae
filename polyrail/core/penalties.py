"""A request's biases, penalties and bans, as the edits that `ops.EditLogits` applies."""

import math
from collections import Counter
from collections.abc import Iterator

from polyrail.core.request import Choice


def logit_edits(choice: Choice) -> dict[int, tuple[float, float, float]]:
    """For each token that is affected: (bias, repetition factor, penalty)."""
    params, tokens = choice.params, choice.sequence.tokens
    biases = params.logit_bias or {}
    repetition = params.repetition_penalty or 1
    repeated = set(tokens) if repetition != 1 else set()

    penalties: dict[int, float] = {}
    presence, frequency = params.presence_penalty or 0, params.frequency_penalty or 0
    if presence or frequency:
        counts = Counter(choice.generated)
        penalties = {token: presence + frequency * count for token, count in counts.items()}
    if not choice.may_stop:
        penalties |= dict.fromkeys(choice.stop_ids, math.inf)
    if params.no_repeat_ngram_size:
        penalties |= dict.fromkeys(_ngram_endings(tokens, params.no_repeat_ngram_size), math.inf)

    return {
        token: (
            biases.get(token, 0),
            repetition if token in repeated else 1,
            penalties.get(token, 0),
        )
        for token in repeated.union(biases, penalties)
    }


def _ngram_endings(tokens: list[int], size: int) -> Iterator[int]:
    """The tokens that would complete a run of `size` which has come before."""
    beginning = tokens[len(tokens) - size + 1 :]
    for last in range(size - 1, len(tokens)):
        if tokens[last - size + 1 : last] == beginning:
            yield tokens[last]
