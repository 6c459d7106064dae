"""The device's part of sampling: a token for each row, candidates for each beam, and logprobs."""

from collections.abc import Callable
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.execution.buffers import GrowingBuffer
from polyrail.core.execution.graphs import GraphCache
from polyrail.core.execution.records import (
    Logprobs,
    ModelInput,
    ModelOutput,
    OutputFuture,
    SamplingInput,
)
from polyrail.core.sampling.logits_processor import LogitsProcessor

Results = dict[str, tuple[Tensor, ...]]
"""By field of `ModelOutput`: one tensor, or the three of a `Logprobs`."""


class Sampler:
    def __init__(self, registry: ops.OpRegistry, graphs: GraphCache) -> None:
        self._device = registry.device
        self._process = LogitsProcessor(registry, graphs)
        self._settings = GrowingBuffer(5, self._device, torch.float32)
        sample = registry.bind(ops.Sample())
        self._sample = graphs.replayed(sample, [sample])
        argmax = registry.bind(ops.Argmax())
        self._argmax = graphs.replayed(argmax, [argmax])
        self._log_probs = registry.bind(ops.LogProbs())
        self._log_softmax, self._top_k = registry.bind(ops.LogSoftmax()), registry.bind(ops.TopK())
        self.last_sampled: Tensor | None = None

    def __call__(
        self, step: ModelInput, head: Callable[[list[int]], Tensor], drawn: Tensor | None
    ) -> OutputFuture:
        """Reads nothing back, so the host waits only once, in `result()`."""
        results: Results = {}
        if step.prompt_logprob_rows:
            targets, scores = iter(step.prompt_logprob_tokens), []
            for rows in step.prompt_logprob_batches():
                tokens = self._device.upload(list(islice(targets, len(rows))), torch.int32)
                scores.append(self._log_probs(head(rows), tokens, step.num_prompt_logprobs))
            results["prompt_logprobs"] = tuple(map(torch.cat, zip(*scores, strict=True)))
        if step.logit_rows:
            sampled = ranked = head(step.logit_rows)
            if step.sampling and step.beams:
                sizes = [len(step.sampling.settings), len(step.beams.settings)]
                sampled, ranked = ranked.split(sizes)
            if step.sampling:
                results |= self.sample(sampled, step.sampling, drawn)
            if step.beams:
                results |= self._rank(ranked, step.beams)
        download = self._device.download([one for some in results.values() for one in some])
        counts = {name: len(tensors) for name, tensors in results.items()}

        def result() -> ModelOutput:
            values = iter(download())
            fields: dict[str, Any] = {
                name: next(values) if count == 1 else Logprobs(*islice(values, count))
                for name, count in counts.items()
            }
            return ModelOutput(**fields)

        return OutputFuture(result)

    def sample(self, logits: Tensor, step: SamplingInput, drawn: Tensor | None) -> Results:
        tokens = self._draw(logits, step) if drawn is None else drawn
        if step.forced_tokens:
            forced = self._device.upload(step.forced_tokens, torch.int32)
            tokens = torch.where(forced < 0, tokens, forced)
        if self._device.has_queue:
            self.last_sampled = tokens.clone()  # a replay may reuse the memory before it is read
        if step.num_logprobs is None:
            return {"token_ids": (tokens,)}
        logprobs = self._log_probs(logits, tokens.clamp(min=0), step.num_logprobs)
        return {"token_ids": (tokens,), "logprobs": logprobs}

    def _draw(self, logits: Tensor, step: SamplingInput) -> Tensor:
        processed = self._process(logits, step, self.last_sampled)
        if step.is_greedy:
            return cast(Tensor, self._argmax(processed))
        return cast(Tensor, self._sample(processed, self._settings.upload_rows(step.settings)))

    def _rank(self, logits: Tensor, step: SamplingInput) -> Results:
        upload, temperatures = self._device.upload, [row[0] for row in step.settings]
        log_probs = self._log_softmax(logits, upload(temperatures, torch.float32))
        # As in transformers, a search's penalties apply to log-probabilities, not to logits.
        processed = self._process(log_probs, step, None)
        ids, scores = self._top_k(processed, step.num_candidates)
        results: Results = {"candidate_ids": (ids,), "candidate_scores": (scores,)}
        if step.num_logprobs is None:
            return results
        if set(temperatures) != {1}:
            log_probs = self._log_softmax(logits, upload([1] * len(logits), torch.float32))
        if step.forced_tokens:
            forced = upload(step.forced_tokens, torch.int32)[:, None]
            ids = torch.where(forced < 0, ids, forced)
        best = self._top_k(log_probs, step.num_logprobs or 1)
        return results | {"beam_logprobs": (log_probs.gather(1, ids.long()), *best)}
