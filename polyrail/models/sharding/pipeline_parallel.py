"""Pipeline parallelism: a stage holds a run of the blocks, and stand-ins for the others.

Every stage runs the family's whole `forward`, and what it computes outside its blocks is cheap and
goes unused. The stages make a ring. The last one's hidden state goes back to the first, which holds
the head beside the embedding, and the encoder if there is one.
"""

import inspect
from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.decoder import Decoder, EncoderDecoder
from polyrail.models.layers.basic import Add, Embedding, Layer, Norm
from polyrail.models.sharding.layers import Localize

Streams = tuple[Tensor, Tensor | None]
"""What a block takes and gives: a branch, and the residual that it is yet to be added to."""


class Absent(nn.Module):
    """Stands for another stage's block."""

    def forward(self, x: Tensor, residual: Tensor | None, *_: Any, **__: Any) -> Streams:
        return x, residual


class Exit(Absent):
    """Stands for the next stage's first block, and keeps what that would get."""

    def __init__(self) -> None:
        super().__init__()
        self.add = Add()

    def forward(self, x: Tensor, residual: Tensor | None, *_: Any, **__: Any) -> Streams:
        # The next norm would add the two, so their sum is all that has to travel.
        self._stream = x if residual is None else self.add.forward(x, residual)
        return x, residual

    def hand_on(self, *_: Any) -> Tensor:
        stream: Tensor = vars(self).pop("_stream")
        return stream


class EarlierEncoder(nn.Module):
    def forward(self, x: Tensor, sources: Batch) -> Tensor | None:
        return sources.handed


class NoEmbedding(Embedding):
    """Gives zeros of an embedding's shape."""

    zeros: Tensor

    def __init__(self, width: int) -> None:
        Layer.__init__(self, ops.Embed())
        self.localize = Localize(range(1))
        self.register_buffer("zeros", torch.zeros(1, width, device="cpu"), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.op(self.localize.forward(ids)[0], self.zeros)


def stream_width(model: Decoder) -> int:
    """Of what one stage hands to the next."""
    return next(layer.op.width for layer in _blocks(model).modules() if isinstance(layer, Norm))


def hidden_width(model: Decoder) -> int:
    """Of what the last stage hands back to the first."""
    return model.head.op.in_features


def most_stages(model: Decoder) -> tuple[int, str]:
    """How many stages the model can be cut into, and why no more."""
    blocks = _blocks(model)
    for block in blocks:
        if list(inspect.signature(block.forward).parameters)[1:3] != ["residual", "batch"]:
            return 1, f"{type(block).__name__} does not take (x, residual, batch) as blocks do"
    return len(blocks), f"the model has only {len(blocks)} blocks to divide among stages"


def stage_blocks(model: Decoder, stages: int) -> list[range]:
    """At least one for each stage, such that the fullest stage holds the fewest parameters."""
    sizes = [_size(block) for block in _blocks(model)]
    sizes[0] += _size(model) - sum(sizes)
    totals = [0, *accumulate(sizes)]

    def edges(room: int) -> list[int]:
        ends = [0]
        for later in reversed(range(stages)):
            fitting = bisect_left(totals, totals[ends[-1]] + room + 1) - 1
            ends.append(min(fitting, len(sizes) - later))
        return ends

    rooms = range(max(sizes), totals[-1] + 1)
    least = rooms[bisect_left(rooms, True, key=lambda room: edges(room)[-1] == len(sizes))]
    return [range(*ends) for ends in pairwise(edges(least))]


def keep_stage(model: Decoder, stage: int, stages: int) -> None:
    blocks, mine = _blocks(model), stage_blocks(model, stages)[stage]
    for index in range(len(blocks)):
        if index not in mine:
            blocks[index] = Absent()
    if stage < stages - 1:
        blocks[mine.stop] = way_out = Exit()
        model.register_forward_hook(way_out.hand_on)
    if stage > 0:
        _enter_at(blocks[mine.start])
        model.embedding = NoEmbedding(hidden_width(model))
        del model.head
        if isinstance(model, EncoderDecoder):
            model.encoder = EarlierEncoder()


def _enter_at(block: nn.Module) -> None:
    own = block.forward

    def forward(x: Tensor, residual: Tensor | None, batch: Batch, *more: Any, **named: Any) -> Any:
        return own(batch.handed, None, batch, *more, **named)

    block.forward = forward


def _blocks(model: Decoder) -> nn.ModuleList:
    blocks = (model.decoder if isinstance(model, EncoderDecoder) else model).blocks
    assert isinstance(blocks, nn.ModuleList)
    return blocks


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
