"""Support for a plugin's family that writes its own `forward`, as the first release asked it to.

Such a family loops over its blocks itself, so it cannot be told to run only some of them, or to
checkpoint them. The functions here get the same effects by replacing and patching its blocks.
No built-in family needs this module.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.decoder import BlockArguments, BlockState, Decoder
from polyrail.models.layers.basic import Add, Embedding, Layer
from polyrail.models.layers.parallel import Localize


def has_own_forward(model: Decoder) -> bool:
    return getattr(model.forward, "__func__", None) is not Decoder.forward


def may_assume_one_block_table(model: Decoder) -> bool:
    """Whether any `forward` is a plugin's, which may use `batch.rows` for every attention layer."""
    homes = (type(module).forward.__module__.partition(".")[0] for module in model.modules())
    return any(home not in ("polyrail", "torch") for home in homes)


def stand_in_for_other_stages(model: Decoder, indices: range, embedding_width: int) -> None:
    """Makes the family's `forward` act as the pipeline stage that has the blocks `indices`.

    Every stage runs the whole `forward`. What that computes outside the stage's blocks is cheap,
    and is thrown away.
    """
    blocks = model.blocks
    for index in range(len(blocks)):
        if index not in indices:
            blocks[index] = _SkippedBlock()
    if indices.stop < len(blocks):
        blocks[indices.stop] = stage_output = _StageOutput()
        model.register_forward_hook(stage_output.replace_model_output)
    if indices.start > 0:
        _read_previous_stage(blocks[indices.start])
        model.embedding = _ZeroEmbedding(embedding_width)


def recompute_blocks_in_backward(model: Decoder) -> None:
    for block in model.blocks:
        if list(block.parameters()):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def record_block_inputs(model: Decoder, batch: Batch) -> tuple[BlockState, BlockArguments]:
    """Runs `forward` without the blocks, to learn their input and each one's other arguments."""
    blocks, recorder = model.blocks, _InputRecorder()
    model.blocks = nn.ModuleList([recorder] * len(blocks))
    try:
        model(batch)
    finally:
        model.blocks = blocks
    return recorder.state, recorder.arguments


class _SkippedBlock(nn.Module):
    """Stands in for a block of another stage."""

    def forward(self, x: Tensor, residual: Tensor | None, *_: Any, **__: Any) -> BlockState:
        return x, residual


class _StageOutput(nn.Module):
    """Stands in for the next stage's first block, and keeps the input that it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.add = Add()

    def forward(self, x: Tensor, residual: Tensor | None, *_: Any, **__: Any) -> BlockState:
        self._output = x if residual is None else self.add.forward(x, residual)
        return x, residual

    def replace_model_output(self, *_: Any) -> Tensor:
        output: Tensor = vars(self).pop("_output")
        return output


class _ZeroEmbedding(Embedding):
    """Stands in for the first stage's embedding, and returns zeros of the right shape."""

    zeros: Tensor

    def __init__(self, width: int) -> None:
        Layer.__init__(self, ops.Embed())
        self.localize = Localize(range(1))
        self.register_buffer("zeros", torch.zeros(1, width, device="cpu"), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.op(self.localize.forward(ids)[0], self.zeros)


class _InputRecorder(nn.Module):
    """Stands in for every block of a relative of Llama, and records what each is given."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: list[tuple[Batch, Tensor | None]] = []

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor | None = None
    ) -> BlockState:
        self.state = x, residual
        self.arguments.append((batch, angles))
        return self.state


def _read_previous_stage(block: nn.Module) -> None:
    """Makes a stage's first block take `batch.handed` instead of the input that it is passed."""
    original = block.forward

    def forward(x: Tensor, residual: Tensor | None, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        return original(batch.handed, None, batch, *args, **kwargs)

    block.forward = forward
