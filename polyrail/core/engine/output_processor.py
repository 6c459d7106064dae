"""Applies a `ModelOutput` to the requests: their tokens, log-probabilities, beams and vectors."""

from collections.abc import Mapping
from functools import partial

from polyrail.core.engine.step_builder import OutputRowMap
from polyrail.core.execution.records import Logprobs, ModelOutput
from polyrail.core.requests.pooling import PoolingRequest
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.core.sampling.beam_search import Ranking
from polyrail.core.scheduling.scheduler import Scheduler
from polyrail.core.scheduling.sequence import SequenceGroup
from polyrail.errors import RequestError


class OutputProcessor:
    """Skips the rows of any group that left `requests` while the step was in flight."""

    def __init__(self, scheduler: Scheduler, requests: Mapping[SequenceGroup, BaseRequest]) -> None:
        self._scheduler, self._requests = scheduler, requests

    def process(
        self, owners: OutputRowMap, output: ModelOutput
    ) -> tuple[list[BaseRequest], list[SequenceGroup]]:
        """Returns the requests that advanced, and the groups in which something ended or failed."""
        if output.prompt_logprobs:
            self._add_prompt_logprobs(owners, output.prompt_logprobs)
        served, ending = self._add_tokens(owners, output)
        first_row = 0
        for group, num_beams in owners.searches:
            if isinstance(request := self._requests.get(group), Request):
                served[request] = None
                try:
                    self._advance_search(request, output, range(first_row, first_row + num_beams))
                except RequestError as error:
                    request.error = error
                if request.finished:
                    ending.append(group)
            first_row += num_beams
        for group, pooled in zip(owners.pooled, output.pooled, strict=True):
            if isinstance(request := self._requests.get(group), PoolingRequest):
                request.finish(pooled)
                served[request] = None
                ending.append(group)
        return list(served), ending

    def _add_tokens(
        self, owners: OutputRowMap, output: ModelOutput
    ) -> tuple[dict[BaseRequest, None], list[SequenceGroup]]:
        served: dict[BaseRequest, None] = {}
        ending: list[SequenceGroup] = []
        tokens, logprobs, is_valid = output.token_ids, output.logprobs, True
        rows = zip(owners.sampled, owners.sampled_groups, strict=True)
        for row, ((choice, draft), group) in enumerate(rows):
            # A draft's row counts only if the rows before it have sampled that draft.
            is_valid = not draft or (is_valid and tokens[row - 1] == draft[-1])
            request = self._requests.get(group)
            if request is None or request.error or choice.finish_reason or not is_valid:
                continue
            served[request] = None
            if logprobs and (count := choice.params.asked.logprobs) is not None:
                choice.token_logprobs.append(logprobs.chosen[row])
                choice.top_logprobs.append(logprobs.top(row, count))
            try:
                choice.append(tokens[row])
            except RequestError as error:
                request.error = error
            if choice.finish_reason or request.error:
                ending.append(group)
        return served, ending

    def _advance_search(self, request: Request, output: ModelOutput, rows: range) -> None:
        search, count = request.search, request.params.asked.logprobs
        assert search is not None
        # Each row is cut to what its own search asked for, so that no other request can affect it.
        kept, rankings = slice(search.num_candidates), []
        for row in rows:
            ids, scores = output.candidate_ids[row][kept], output.candidate_scores[row][kept]
            chosen = best_tokens = None
            if count is not None and (logprobs := output.beam_logprobs):
                chosen, best_tokens = logprobs.chosen[row], logprobs.top(row, count)
            rankings.append(Ranking(ids, scores, chosen, best_tokens))
        search.advance(rankings, partial(self._scheduler.fork_sequences, request.groups[0]))
        if not search.beams:
            best, request.search = search.best(), None
            del request.choices[len(best) :]
            for choice, hypothesis in zip(request.choices, best, strict=True):
                choice.copy_hypothesis(hypothesis)

    def _add_prompt_logprobs(self, owners: OutputRowMap, logprobs: Logprobs) -> None:
        end = 0
        for group, num_rows in owners.scored:
            rows, end = range(end, end + num_rows), end + num_rows
            request = self._requests.get(group)
            if isinstance(request, Request) and request.prompt_logprobs is not None:
                request.prompt_logprobs += logprobs.chosen[rows.start : end]
                if request.prompt_top_logprobs is not None:
                    count = request.params.asked.logprobs or 0
                    request.prompt_top_logprobs += [logprobs.top(row, count) for row in rows]
