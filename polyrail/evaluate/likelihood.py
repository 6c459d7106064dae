"""The log-likelihoods of texts that differ only in their last few tokens.

`prompt_logprobs` would compute the shared part once for each text, with the output head at every
position. Here one request computes the shared part, and its top log-probabilities usually include
every token that has to be scored. Any other token is scored by a request that forces it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from polyrail.core.params import OFF, SamplingParams

if TYPE_CHECKING:
    from polyrail import Engine

ALTERNATIVES = 20

GREEDY = SamplingParams(
    temperature=0,
    num_beams=1,
    min_tokens=0,
    repetition_penalty=1,
    no_repeat_ngram_size=0,
    stop=(),
    forced_eos_token_id=OFF,
)
"""Overrules every setting of a checkpoint that could change a greedy output."""

Texts = Sequence[list[int]]


def log_likelihoods(engine: "Engine", groups: Sequence[Texts]) -> list[list[float]]:
    """For each text, the log-probability of its tokens after those that its group shares."""
    prefix_lengths = [_shared_length(texts) for texts in groups]
    first = engine.generate(
        [texts[0][:prefix_len] for texts, prefix_len in zip(groups, prefix_lengths, strict=True)],
        replace(GREEDY, max_tokens=1, logprobs=ALTERNATIVES),
    )
    scores = [[0.0] * len(texts) for texts in groups]
    owners, prompts, forced = [], [], []
    for group, (texts, prefix_len, result) in enumerate(
        zip(groups, prefix_lengths, first, strict=True)
    ):
        (best,) = result.outputs[0].top_logprobs or []
        for text, ids in enumerate(texts):
            for position in range(prefix_len, len(ids)):
                if position == prefix_len and ids[position] in best:
                    scores[group][text] += best[ids[position]]
                else:
                    owners.append((group, text))
                    prompts.append(ids[:position])
                    forced.append(_forcing([ids[position]], max_tokens=1))
    # These requests find the shared prefix in the prefix cache.
    for (group, text), result in zip(owners, engine.generate(prompts, forced), strict=True):
        (logprob,) = result.outputs[0].token_logprobs or []
        scores[group][text] += logprob
    return scores


def reply_log_likelihoods(engine: "Engine", prompts: Texts, replies: Texts) -> list[list[float]]:
    """For each prompt, the log-probability that its output opens with each of the replies."""

    def scores(reply: list[int]) -> Iterator[float]:
        # A checkpoint may force a BOS first, as BART's does.
        for result in engine.generate(prompts, _forcing(reply, max_tokens=len(reply) + 1)):
            (output,) = result.outputs
            start = int(output.token_ids[: len(reply)] != reply)
            yield sum((output.token_logprobs or [])[start : start + len(reply)])

    return [list(each) for each in zip(*map(scores, replies), strict=True)]


def _shared_length(texts: Texts) -> int:
    """The common prefix's length, capped so that each text keeps at least one token to score."""
    columns = zip(*(ids[:-1] for ids in texts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _forcing(tokens: list[int], max_tokens: int) -> SamplingParams:
    """Parameters that force `tokens`. The engine still reports the model's log-probabilities."""
    return replace(GREEDY, max_tokens=max_tokens, logprobs=0, forced_prefix=tokens)
