"""What runs before the first request: a trial that sizes the KV cache, and then the warm-up.

Every rank of a replica runs the same dummy steps by itself, so their collectives match.
"""

import logging
import math
from collections.abc import Iterator
from functools import partial

import torch

from polyrail.core.execution.cache_size import LEAST_STATES, plan_cache_size
from polyrail.core.execution.device_graphs import MAX_PIECEWISE_TOKENS, DeviceGraphCache
from polyrail.core.execution.dummy_steps import Shape, dummy_step, prompt_shape
from polyrail.core.execution.model_runner import CacheSize, ModelRunner
from polyrail.core.execution.records import MAX_SCORED_ROWS, ModelInput, PenaltyInput
from polyrail.core.sampling.sampler import Sampler
from polyrail.errors import DeviceError, RequestError, is_out_of_memory
from polyrail.models.decoder import Encoder, EncoderDecoder

logger = logging.getLogger(__name__)

TRIAL_CONTEXT = 8192
"""Attention kernels need no more memory for a longer context, and its trial would take seconds."""
TUNING_CONTEXT = 1024
NOISE_PERIOD = 4093
"""A prime, so that no two nearby blocks get the same values."""
CURE = "Lower max_batch_tokens, max_batch_size or max_model_len."


def prepare_runners(runners: list[ModelRunner]) -> None:
    """A model and its draft model share one budget, and get room for as many tokens each."""
    first, options, size = runners[0], runners[0].options, plan_cache_size(runners)
    rehearses = first.device.warms_up and all(map(_takes_dummy_tokens, runners))
    # Ranks run the trial together, and a launcher may have given only some of them a size.
    is_sized = options.ranks == 1 and (options.num_blocks or options.kv_cache_bytes)
    if rehearses and not is_sized:
        reserved = sum(_working_memory(runner, size) for runner in runners)
        size = CacheSize(*map(min, size, plan_cache_size(runners, reserved)))
    for runner in runners:
        runner.allocate_cache(size)
    for runner in runners if rehearses and options.warm_up else ():
        _warm_up(runner)


def _takes_dummy_tokens(runner: ModelRunner) -> bool:
    if isinstance(runner.model, Encoder):  # Dummy steps decode, and it has no KV cache to size.
        return False
    try:
        runner.model.layout([0], {})
    except RequestError:  # a plugin's family may insist on a certain form of prompt
        return False
    return True


def _working_memory(runner: ModelRunner, max_size: CacheSize) -> int:
    """The bytes that the largest steps need, besides the weights and the KV cache."""
    runner.allocate_cache(CacheSize(1, LEAST_STATES), max_size)
    limits, graphs = runner.limits, runner.graphs
    length = min(limits.length, max(TRIAL_CONTEXT, limits.tokens))
    decoding = [(1, min(length, TUNING_CONTEXT))]
    prompts = prompt_shape(limits.tokens - limits.seqs + 1, length, length)[: limits.seqs]
    largest = dummy_step(
        runner,
        prompts + decoding * (limits.seqs - len(prompts)),
        is_greedy=False,
        source_len=length if isinstance(runner.model, EncoderDecoder) else 0,
    )
    _add_every_feature(largest)
    steps = [largest]
    recorder, graphs.recorder = graphs.recorder, None
    if recorder:  # Graphs keep their memory to themselves.
        steps.append(dummy_step(runner, decoding * limits.seqs, is_greedy=False))
    logger.info("Running the largest step, to size the KV cache")
    try:
        return sum(runner.device.peak_memory(partial(_run, runner, step)) for step in steps)
    except Exception as error:
        if not _is_survivable(error, runner):
            raise
    finally:
        graphs.recorder = recorder
    logger.warning("The largest step does not fit in memory, so such steps will fail. %s", CURE)
    return runner.device.free_memory() // 2


def _add_every_feature(step: ModelInput) -> None:
    assert step.sampling is not None
    slots = range(len(step.logit_rows))
    clears = [value for slot in slots for value in (-1, slot)]
    settings: list[tuple[float, ...]] = [(slot, 1.1, 0.1, 0.1) for slot in slots]
    step.sampling.penalties = PenaltyInput(len(slots), clears, [0, 0, 1], settings)
    step.sampling.edits_logits, step.sampling.num_logprobs = True, 1
    step.prompt_logprob_rows = list(range(min(MAX_SCORED_ROWS, len(step.token_ids))))
    step.prompt_logprob_tokens = [0] * len(step.prompt_logprob_rows)


def _warm_up(runner: ModelRunner) -> None:
    """Compiles and tunes the kernels and captures the graphs, so that no request waits for that."""
    graphs = runner.graphs
    steps, graphs.may_check = list(_warm_up_steps(runner)), False
    logger.info("Warming up with %d sizes of step", len(steps))
    _fill_with_noise(runner)
    with runner.device.tuner.timing():
        for shape, is_greedy in steps:
            _run_if_it_fits(runner, dummy_step(runner, shape, is_greedy))
    graphs.may_check = True

    # Other tokens and lengths than were captured, so that a graph which kept those fails its check.
    limits, config = runner.limits, runner.cache_config
    num_seqs, length = min(2, limits.seqs), min(3, limits.length)
    num_blocks = num_seqs * len(config.groups) * math.ceil(length / config.block_size)
    if isinstance(graphs, DeviceGraphCache) and num_blocks <= config.num_blocks:
        for num_new, is_greedy in ((length, True), (1, True), (1, False)):
            if num_new * num_seqs <= limits.tokens:
                shape = [(num_new, length)] * num_seqs
                _run_if_it_fits(runner, dummy_step(runner, shape, is_greedy, seed=1000))
    for tensor in runner.cache.unique_tensors.values():
        tensor.zero_()


def _fill_with_noise(runner: ModelRunner) -> None:
    """Over a cache of zeros, the tuner could not tell a wrong attention kernel from a right one."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(NOISE_PERIOD, generator=generator, device="cpu")
    for tensor in runner.cache.unique_tensors.values():
        if tensor.is_floating_point() and tensor.is_contiguous():
            periods = tensor.view(-1)[: tensor.numel() // NOISE_PERIOD * NOISE_PERIOD]
            periods.unflatten(0, (len(periods) // NOISE_PERIOD, NOISE_PERIOD)).copy_(
                noise.to(tensor.device, tensor.dtype)
            )


def _warm_up_steps(runner: ModelRunner) -> Iterator[tuple[Shape, bool]]:
    """The largest come first, so that the others reuse their memory.

    Decoding comes before prompts, since it gains most if the device limits the number of graphs.
    """
    limits, graphs = runner.limits, runner.graphs
    decoding = [(1, min(limits.length, TUNING_CONTEXT))]
    batch_sizes = {graphs.padded(size) for size in range(1, limits.seqs + 1)}
    token_counts = {1 << power for power in range(1, limits.tokens.bit_length() + 1)}
    if not graphs.recorder:
        batch_sizes = {1, *(size for size in token_counts if size < 2 * limits.seqs)}
    elif isinstance(graphs, DeviceGraphCache):
        token_counts |= set(map(graphs.piecewise_size, range(2, MAX_PIECEWISE_TOKENS + 1)))
    batches = sorted({min(size, limits.seqs) for size in batch_sizes}, reverse=True)
    yield from ((decoding * size, True) for size in batches)
    for size in sorted({min(size, limits.tokens) for size in token_counts}, reverse=True):
        yield prompt_shape(size, limits.length)[: limits.seqs], True
    yield from ((decoding * size, False) for size in batches)


def _run_if_it_fits(runner: ModelRunner, step: ModelInput) -> None:
    try:
        _run(runner, step)
    except Exception as error:
        if not _is_survivable(error, runner):
            raise
        logger.info("A step of %d tokens does not fit in memory. %s", len(step.token_ids), CURE)


def _is_survivable(error: Exception, runner: ModelRunner) -> bool:
    if is_out_of_memory(error) and runner.options.tp * runner.options.pp > 1:
        # The other ranks are waiting in a collective that this one will never reach.
        raise DeviceError(f"A trial step does not fit in memory. {CURE}") from error
    return is_out_of_memory(error)


def _run(runner: ModelRunner, step: ModelInput) -> None:
    if (forwarded := runner.forward_to_head(step)) is not None:
        sampler = Sampler(runner.registry, runner.graphs)
        sampler(step, partial(runner.logits, forwarded), forwarded.tokens).result()
