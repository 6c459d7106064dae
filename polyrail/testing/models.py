"""Tiny models through the whole engine: what the ops' cases, one call at a time, cannot show."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from polyrail import SamplingParams
from polyrail.testing.check import Check, Result, Trial
from polyrail.testing.rig import LONG, Job, Rig, open_rig
from polyrail.testing.samplers import ComparingSampler

TOLERANCES = {torch.float32: 5e-4, torch.float16: 0.06, torch.bfloat16: 0.5}
"""The largest error allowed in any log-probability.

In bfloat16 the references err by up to 0.2, and one position that is off by one errs by 1 to 7.
"""

STRAY_DRAWS = 0.02
"""The share of draws that may differ, since one that falls on a boundary can go either way."""

BATCH = 5
MANY_TOKENS = 70
STEPS_A_SIZE = 3  # one to warm up, one to record and one to replay

Scenario = Callable[[Rig, Result], None]


def model_checks(trial: Trial) -> Iterator[Check]:
    scenarios: dict[str, Scenario] = {
        "chunked-prefill": _chunked_prefill,
        "decode": _decode,
        "forks": _forks,
        "beams": _beams,
        "sampling": _sampling,
    }
    if trial.captures:
        scenarios["capture"] = _capture
    for family in ("llama", "gpt2"):
        for label, scenario in scenarios.items():
            yield Check(family, label, partial(_measure, family, scenario))
        yield Check("int4", family, partial(_measure, family, _quantized, quantization="int4"))
    yield Check("bart", "beams", partial(_measure, "bart", _beams))


def _measure(
    family: str, scenario: Scenario, trial: Trial, result: Result, quantization: str | None = None
) -> None:
    result.tolerance = TOLERANCES[trial.dtype]
    with open_rig(trial, family, quantization) as rig:
        providers = {binding.provider for binding in rig.runner.registry.bindings}
        result.provider = ", ".join(sorted(providers))
        scenario(rig, result)


def _chunked_prefill(rig: Rig, result: Result) -> None:
    """Chunks end inside blocks, and share their steps with sequences that already decode."""
    size = rig.block_size
    rig.loop.scheduler.max_num_tokens = size + 7
    params = SamplingParams(max_tokens=4, prompt_logprobs=True)
    result.error = _against_reference(rig, [(n, params) for n in (2, size + 1, 3 * size + 5)])


def _decode(rig: Rig, result: Result) -> None:
    result.error = _against_reference(rig, _shrinking_batch(rig.block_size))


def _forks(rig: Rig, result: Result) -> None:
    """The outputs part in the middle of a block, which must be copied."""
    length = rig.block_size + rig.block_size // 2 + 1
    result.error = _against_reference(rig, [(length, SamplingParams(max_tokens=4, n=3))])


def _beams(rig: Rig, result: Result) -> None:
    """Beside a greedy request. Whichever beams win, they must have the reference's numbers."""
    length = rig.block_size + rig.block_size // 2 + 1
    params = SamplingParams(max_tokens=8, num_beams=4, n=4, logprobs=0, no_repeat_ngram_size=1)
    jobs = [(length, params), (3, SamplingParams(max_tokens=4))]
    request, _ = rig.run(
        jobs, capture=rig.loop.tasks.generation_builder().capacity.encodes
    )  # it has no other check of that
    errors = []
    for choice in request.choices:
        log_probs = rig.reference.log_probs(
            request.inputs.tokens + choice.generated[:-1], request.inputs.source
        )
        log_probs = log_probs[-len(choice.generated) :]
        expected = log_probs[range(len(log_probs)), choice.generated]
        errors.append(_distance(torch.tensor(choice.token_logprobs), expected))
        errors.append(_distance(torch.tensor(choice.score), expected.mean()))
    result.error = max(errors)
    if (found := len({tuple(choice.generated) for choice in request.choices})) < params.n:
        result.fault = f"{params.n} beams gave {found} different outputs"


def _sampling(rig: Rig, result: Result) -> None:
    """Rows with different settings in one batch. The error is the share of draws that differ."""
    params = partial(SamplingParams, max_tokens=16, seed=0)
    settings = [
        params(temperature=0, repetition_penalty=1.5),
        params(temperature=1, n=2, logprobs=3),
        params(temperature=2, top_k=7, logit_bias={5: 3, 6: -math.inf}),
        params(temperature=0.8, top_p=0.7, presence_penalty=1),
        params(temperature=1.5, min_p=0.1, logprobs=0),
        params(temperature=3, top_k=40, top_p=0.9),
    ]
    rig.loop.executor.sampler = sampler = ComparingSampler(rig.runner, result.tolerance)
    rig.run(list(enumerate(settings, start=2)))
    result.error = sampler.agreements.count(False) / len(sampler.agreements)
    result.tolerance = STRAY_DRAWS


def _capture(rig: Rig, result: Result) -> None:
    """Replay against the same kernels run eagerly. The second batch outgrows what was recorded."""
    size = rig.block_size
    short = _shrinking_batch(size)
    *others, (length, params) = [(length + size, params) for length, params in short]
    long = [*others, (length + LONG // size * size, params)]
    result.error = max(
        _distance(rig.distributions(jobs)[1], rig.distributions(jobs, capture=True)[1])
        for jobs in (short, long)
    )
    graphs = rig.runner.graphs
    if missed := [
        size for size in range(1, BATCH + 1) if graphs.padded(size) not in graphs.by_size
    ]:
        result.fault = f"the device has a recorder, but no batch of {missed[0]} was replayed"


def _quantized(rig: Rig, result: Result) -> None:
    """Many tokens and then a few, which kernels serve differently, with replay if there is any."""
    if rig.runner.dtype != torch.float32:  # a kernel may round its inputs to 8 bits
        result.tolerance = TOLERANCES[torch.bfloat16]
    params = SamplingParams(max_tokens=STEPS_A_SIZE + 2, prompt_logprobs=True)
    result.error = _against_reference(rig, [(3, params), (MANY_TOKENS, params)], capture=True)


def _shrinking_batch(block_size: int) -> list[Job]:
    """The sequences end one by one, each on a step that takes it into a new block."""
    steps = range(STEPS_A_SIZE, STEPS_A_SIZE * BATCH + 1, STEPS_A_SIZE)
    return [(-last % block_size + 1, SamplingParams(max_tokens=last + 1)) for last in steps]


def _against_reference(rig: Rig, jobs: list[Job], capture: bool = False) -> float:
    requests, actual = rig.distributions(jobs, capture)
    expected, errors = [], []
    for request in requests:
        prompt = request.prompt_token_ids
        for choice in request.choices:
            log_probs = rig.reference.log_probs(prompt + choice.generated[:-1])
            expected.append(log_probs[len(prompt) - 1 :])
        if request.prompt_logprobs is not None:
            scores = log_probs[range(len(prompt) - 1), prompt[1:]]
            errors.append(_distance(torch.tensor(request.prompt_logprobs[1:]), scores))
    return max([_distance(actual, torch.cat(expected)), *errors])


def _distance(actual: Tensor, expected: Tensor) -> float:
    largest = float((actual - expected).abs().max())
    return math.inf if math.isnan(largest) else largest
