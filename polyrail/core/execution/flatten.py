"""Flattens a scheduled step into the record that a model runs on."""

from collections.abc import Sequence as ReadOnly
from itertools import accumulate

from polyrail.core.execution.records import ModelInput
from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.core.scheduling.sequence import ScheduledStep, Sequence, SequenceGroup
from polyrail.models.images import spans_within
from polyrail.ops import dtype_name
from polyrail.ops.recurrent import NO_STATE


def flatten_step(step: ScheduledStep, config: KVCacheConfig) -> ModelInput:
    """Fills in what the forward pass needs. The caller adds the rows that need logits."""
    groups, sequences, starts, ends = zip(*step.chunks, strict=True)
    drafts, size, num_groups = step.draft_tokens, config.block_size, len(config.groups)
    if drafts:
        ends = tuple(end + len(drafts.get(one, ())) for _, one, _, end in step.chunks)

    owners: ReadOnly[Sequence]
    if sum(ends) - sum(starts) == len(sequences):  # a decoding step needs no loop over its chunks
        owners, positions, query_starts = sequences, list(starts), list(range(len(starts) + 1))
        token_ids = [one.tokens[start] for one, start in zip(sequences, starts, strict=True)]
    else:
        owners, positions, query_starts, token_ids = [], [], [0], []
        for sequence, start, end in zip(sequences, starts, ends, strict=True):
            owners += [sequence] * (end - start)
            positions += range(start, end)
            token_ids += sequence.tokens[start:end] + drafts.get(sequence, [])
            query_starts.append(len(positions))

    model_input = ModelInput(
        token_ids,
        positions,
        query_starts,
        list(ends),
        slots=[_slots(owners, positions, at, size) for at in range(len(config.window_blocks))],
        block_tables=[[one.block_tables[at] for one in sequences] for at in range(num_groups)],
        block_copies=step.block_copies,
        encoder_input=_sources(step.to_encode, size) if step.to_encode else None,
        has_drafts=bool(drafts),
    )
    if config.num_states:
        pairs = zip(sequences, starts, strict=True)
        model_input.state_sources = [one.states[at] if at else NO_STATE for one, at in pairs]
        pairs = zip(owners, positions, strict=True)
        model_input.state_targets = [one.states.get(at + 1, NO_STATE) for one, at in pairs]
    first = groups[0].prompt  # a model's prompts are all of one kind
    if config.is_prefix_lm:
        model_input.prefix_lens = [group.prompt.bidirectional for group in groups]
    if first.source:
        model_input.source_lens = [len(group.prompt.source) for group in groups]
    for name, feature in first.marks.items():
        values: list[float] = []
        model_input.token_features[name] = dtype_name(feature.dtype), values
        for group, start, end in zip(groups, starts, ends, strict=True):
            values += map(group.prompt.marks[name].at, range(start, end))
    if any(group.prompt.images for group in groups):
        _add_images(step, model_input)
    return model_input


def _add_images(step: ScheduledStep, model_input: ModelInput) -> None:
    spans = []
    for index, (group, _, start, end) in enumerate(step.chunks):
        spans += (found := spans_within(group.prompt.images, start, end))
        model_input.image_sequences += [index] * len(found)
    model_input.image_spans = tuple(spans)


def _sources(groups: list[SequenceGroup], block_size: int) -> ModelInput:
    lengths = [len(group.prompt.source) for group in groups]
    owners = [group.sequences[0] for group in groups for _ in group.prompt.source]
    positions = [position for length in lengths for position in range(length)]
    token_ids = [token for group in groups for token in group.prompt.source]
    slots = _slots(owners, positions, -1, block_size)
    return ModelInput(token_ids, positions, [0, *accumulate(lengths)], lengths, [slots])


def _slots(owners: ReadOnly[Sequence], positions: list[int], group: int, size: int) -> list[int]:
    return [
        sequence.block_tables[group][position // size] * size + position % size
        for sequence, position in zip(owners, positions, strict=True)
    ]
