"""Steps with made-up tokens and no requests, for trials and warm-ups."""

import math
from itertools import count, islice

from polyrail.core.execution.flatten import flatten_step
from polyrail.core.execution.model_runner import ModelRunner
from polyrail.core.execution.records import GREEDY, ModelInput, SamplingInput
from polyrail.core.scheduling.sequence import Chunk, ScheduledStep, Sequence, SequenceGroup
from polyrail.ops.recurrent import NO_STATE

Shape = list[tuple[int, int]]
"""For each sequence, its number of new tokens and its length."""

RANDOM = (0.8, 40, 0.9, 0.01, 0.5)


def dummy_step(
    runner: ModelRunner, shape: Shape, is_greedy: bool = True, source_len: int = 0, seed: int = 0
) -> ModelInput:
    """Samples each sequence's last token. Sequences share blocks if the cache has too few.

    With `source_len`, an encoder first reads a source of that length.
    """
    config, model = runner.cache_config, runner.model
    blocks = (block % config.num_blocks for block in count())
    # Varied tokens, so that a mixture's router spreads them over its experts.
    ids = (index * 7919 % model.vocab_size for index in count(seed + 1))
    step = ScheduledStep()
    for num_new, length in shape:
        prompt = model.layout(
            list(islice(ids, source_len if not step.chunks and source_len else 1)), {}
        )
        sequence = Sequence([0] * (length - num_new) + list(islice(ids, num_new)))
        sequence.states = {length - num_new: NO_STATE, length: 0}
        for spec in config.groups:
            num_keys = len(prompt.source) if spec.kind == "cross_attention" else length
            num_blocks = math.ceil(num_keys / config.block_size)
            sequence.block_tables.append(tuple(islice(blocks, num_blocks)))
        step.chunks.append(
            Chunk(SequenceGroup([sequence], prompt), sequence, length - num_new, length)
        )
    if source_len:
        step.admitted.append(step.chunks[0].group)
    model_input = flatten_step(step, config)
    model_input.logit_rows = [end - 1 for end in model_input.query_starts[1:]]
    settings: list[tuple[float, ...]] = [GREEDY if is_greedy else RANDOM] * len(shape)
    model_input.sampling = SamplingInput(settings=settings, is_greedy=is_greedy)
    return model_input


def prompt_shape(num_tokens: int, max_length: int, context: int = 0) -> Shape:
    """As few sequences as hold the tokens. Each has at least `context` tokens in all."""
    chunks = (min(max_length, num_tokens - at) for at in range(0, num_tokens, max_length))
    return [(size, max(size, min(context, max_length))) for size in chunks]
