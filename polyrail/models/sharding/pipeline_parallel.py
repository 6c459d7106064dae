"""Pipeline parallelism: divides a model's blocks among stages, and keeps one stage's weights.

The stages form a ring. The last one sends its hidden states back to the first, which has the head
as well as the embedding, and any encoder or vision tower. Other layers outside the blocks are
small, and every stage keeps them.
"""

import inspect
from bisect import bisect_left
from itertools import accumulate, pairwise

from torch import nn

from polyrail.models import legacy_forward
from polyrail.models.decoder import Decoder, EncoderDecoder
from polyrail.models.layers.basic import Add, Attention, Concat, Norm


def stream_width(model: Decoder) -> int:
    """The width of the residual stream, with any carried inputs, which one stage sends the next."""
    norms = (layer for layer in model.blocks.modules() if isinstance(layer, Norm))
    return next(norms).op.width + model.carried_width


def hidden_width(model: Decoder) -> int:
    """The width of the final hidden states, which the last stage sends back to the first."""
    return model.head.op.in_features


def max_pp_size(model: Decoder) -> tuple[int, str]:
    """The most stages that the model can be divided into, and the reason for that limit."""
    blocks = model.blocks
    for block in blocks:
        if list(inspect.signature(block.forward).parameters)[1:3] != ["residual", "batch"]:
            return 1, f"{type(block).__name__} does not take (x, residual, batch) as blocks do"
    if (count := len(_inseparable_runs(model))) < len(blocks):
        return count, f"blocks that share KV must stay together, which leaves only {count} parts"
    return len(blocks), f"the model has only {len(blocks)} blocks to divide among stages"


def stage_blocks(model: Decoder, stages: int) -> list[range]:
    """Each stage's blocks: at least one, and such that the largest stage is as small as can be."""
    runs, blocks = _inseparable_runs(model), list(model.blocks)
    sizes = [sum(_num_parameters(blocks[index]) for index in run) for run in runs]
    sizes[0] += _num_parameters(model) - sum(sizes)
    totals = [0, *accumulate(sizes)]

    def edges(capacity: int) -> list[int]:
        """Fills the stages in turn up to `capacity`, leaving a block for each later stage."""
        ends = [0]
        for later in reversed(range(stages)):
            fitting = bisect_left(totals, totals[ends[-1]] + capacity + 1) - 1
            ends.append(min(fitting, len(sizes) - later))
        return ends

    capacities = range(max(sizes), totals[-1] + 1)
    smallest = bisect_left(capacities, True, key=lambda size: edges(size)[-1] == len(sizes))
    ends = pairwise(edges(capacities[smallest]))
    return [range(runs[first].start, runs[end - 1].stop) for first, end in ends]


def keep_stage(model: Decoder, stage: int, stages: int) -> None:
    indices, embedding_width = stage_blocks(model, stages)[stage], hidden_width(model)
    for index in range(len(model.blocks)):
        if index not in indices:
            # Deleting the entry would renumber the later blocks, and so rename their weights.
            model.blocks.register_module(str(index), None)
    if stage > 0:
        model.embedding = None
        del model.head
        for name in model.first_stage_layers:
            delattr(model, name)
        if model.tower and indices.start >= model.tower.num_deepstack:
            model.tower = None
        if isinstance(model, EncoderDecoder):
            model.encoder = None
    if legacy_forward.has_own_forward(model):
        legacy_forward.stand_in_for_other_stages(model, indices, embedding_width)
        return
    model.pipeline_block_range = indices
    if stage < stages - 1:
        model.pipeline_output_add, model.pipeline_output_concat = Add(), Concat()


def _inseparable_runs(model: Decoder) -> list[range]:
    """Divides the blocks wherever no attention layer reads the KV cache of one before the cut."""
    block_of: dict[nn.Module, int] = {}
    starts: list[int] = []
    for index, block in enumerate(model.blocks):
        layers = [layer for layer in block.modules() if isinstance(layer, Attention)]
        block_of |= dict.fromkeys(layers, index)
        first = min((block_of[layer.kv_source] for layer in layers), default=index)
        starts = [start for start in [*starts, index] if start <= first]
    return [range(*ends) for ends in pairwise([*starts, len(model.blocks)])]


def _num_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
