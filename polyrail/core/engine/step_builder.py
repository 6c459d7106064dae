"""Turns a scheduled step into a `ModelInput`, and notes who owns each row of the output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.records import ModelInput
from polyrail.core.requests.pooling import PoolingRequest
from polyrail.core.requests.request import BaseRequest, Choice, Request
from polyrail.core.sampling.inputs import SamplingInputBuilder
from polyrail.core.sampling.speculation.drafter import Draft
from polyrail.core.sampling.state import Row
from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.core.scheduling.sequence import Chunk, ScheduledStep, SequenceGroup


@dataclass
class OutputRowMap:
    """For each part of a `ModelOutput`, what its rows belong to."""

    sampled: list[tuple[Choice, tuple[int, ...]]] = field(default_factory=list)
    sampled_groups: list[SequenceGroup] = field(default_factory=list)
    """The group of each of `sampled`."""
    searches: list[tuple[SequenceGroup, int]] = field(default_factory=list)
    """The groups that are beam searches, each with its number of beams."""
    scored: list[tuple[SequenceGroup, int]] = field(default_factory=list)
    """The groups that want prompt log-probabilities, each with its number of rows."""
    pooled: list[SequenceGroup] = field(default_factory=list)


class StepBuilder:
    def __init__(
        self, config: KVCacheConfig, requests: Mapping[SequenceGroup, BaseRequest]
    ) -> None:
        self._config, self._requests = config, requests
        self._sampling = SamplingInputBuilder()

    def empty_drafts(self, step: ScheduledStep) -> Iterator[Draft]:
        """One for each output that the step samples."""
        for group, sequence, _, end in step.chunks:
            request = self._requests[group]
            if (
                isinstance(request, Request)
                and request.search is None
                and end == len(sequence.tokens)
            ):
                yield Draft(group, request.choice_of[sequence], request.encoded)

    def build(self, step: ScheduledStep) -> tuple[ModelInput, OutputRowMap]:
        model_input, owners = flatten_step(step, self._config), OutputRowMap()
        sampled, logit_rows, drafts = owners.sampled, model_input.logit_rows, step.draft_tokens
        beams: list[Row] = []
        beam_rows, num_candidates = [], 0
        for chunk, first_row in zip(step.chunks, model_input.query_starts, strict=False):
            group, sequence, start, end = chunk
            request = self._requests[group]
            if not isinstance(request, Request):
                assert isinstance(request, PoolingRequest)
                if end == len(sequence.tokens):
                    first = max(start, request.first_pooled)
                    rows = first_row + first - start, first_row + end - start
                    model_input.pooled_rows.append((*rows, first))
                    owners.pooled.append(group)
                continue
            if group.logits_from is not None:
                _score_prompt(chunk, first_row, request, model_input, owners)
            if end < len(sequence.tokens):
                continue
            last_row = first_row + end - start - 1
            if search := request.search:
                beam_rows.append(last_row)
                if sequence is group.sequences[0]:  # a search's beams all run in the same step
                    beams += [(beam.state, ()) for beam in search.beams]
                    owners.searches.append((group, len(search.beams)))
                    num_candidates = max(num_candidates, search.num_candidates)
                continue
            logit_rows.append(last_row)
            sampled.append((request.choice_of[sequence], ()))
            owners.sampled_groups.append(group)
            if drafts and (draft := drafts.get(sequence)):
                lengths = range(1, len(draft) + 1)
                logit_rows += [last_row + length for length in lengths]
                sampled += [(sampled[-1][0], tuple(draft[:length])) for length in lengths]
                owners.sampled_groups += [group] * len(draft)
        logit_rows += beam_rows
        if any(adapter_ids := [chunk.group.prompt.adapter_id for chunk in step.chunks]):
            model_input.adapter_ids = adapter_ids
        model_input.sampling = self._sampling.build(sampled) if sampled else None
        model_input.beams = self._sampling.build(beams, num_candidates) if beams else None
        return model_input, owners


def add_placeholders(owners: OutputRowMap) -> bool:
    """Lets the sequences of a submitted step be scheduled again before their tokens are known.

    Returns False, and adds none, if the next step needs one of those tokens on the host.
    """
    if owners.searches or any(choice.params.needs_tokens_on_host for choice, _ in owners.sampled):
        return False
    for group in owners.sampled_groups:
        if len(group.sequences[0].tokens) >= group.prompt.valid_length:  # it is about to restart
            return False
    for row, (choice, _) in enumerate(owners.sampled):
        tokens, params = choice.sequence.tokens, choice.params
        if len(tokens) + 1 < params.prompt_length + params.max_output:  # unless it is about to end
            tokens.append(-1 - row)
    return True


def _score_prompt(
    chunk: Chunk, first_row: int, request: Request, model_input: ModelInput, owners: OutputRowMap
) -> None:
    group, _, start, end = chunk
    assert group.logits_from is not None
    prompt = request.prompt_token_ids
    positions = range(group.logits_from, min(end, len(prompt) - 1))
    if positions:
        model_input.prompt_logprob_rows += [first_row + position - start for position in positions]
        model_input.prompt_logprob_tokens += prompt[positions.start + 1 : positions.stop + 1]
        count = request.params.asked.logprobs or 0
        model_input.num_prompt_logprobs = max(model_input.num_prompt_logprobs, count)
        owners.scored.append((group, len(positions)))
    group.logits_from = max(positions.start, end) if end < len(prompt) - 1 else None
