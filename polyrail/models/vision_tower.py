"""The base class of the vision towers, and the parts that they share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.images import Tile
from polyrail.models.layers.basic import Linear
from polyrail.models.layers.blocks import SelfAttention, plain_attention
from polyrail.models.weight_names import WeightNames
from polyrail.ops import AttentionMetadata


class VisionTower(nn.Module):
    """Turns a tile's patches into the embeddings of its tokens.

    It reads one tile at a time, so the result cannot depend on other requests. It is never
    captured, so unlike a family it may use torch between its layers.
    """

    patch_size: int
    merge_size: int
    """A square of patches with this many on a side becomes one token."""
    patches: Linear
    num_deepstack = 0
    """How many of the language model's first blocks get further features of the image."""
    bidirectional_tokens = 0
    """If an image's tokens attend to one another in the language model: how many it has."""

    def forward(self, tile: Tile) -> list[Tensor]:
        """Returns the embeddings, and then any DeepStack features. Each is [tokens, width]."""
        raise NotImplementedError

    def can_read(self, tile: Tile) -> bool:
        """Whether an image processor's settings suit this tower."""
        return tile.patches.shape[1] == self.patches.op.in_features

    def added_to(self, names: WeightNames) -> WeightNames:
        """The language model's weight names, with those of this tower as its `tower`."""
        raise NotImplementedError


def patch_attention(width: int, heads: int, has_rope: bool = False) -> SelfAttention:
    op = replace(plain_attention(width, heads), causal=False)
    if has_rope:
        op = replace(op, rope=ops.Rope(head_dim=op.head_dim, rotary_dim=op.head_dim))
    return SelfAttention(width, op, qkv_bias=True, out_bias=True)


def patch_batch(lengths: Sequence[int], on: torch.device) -> Batch:
    """A batch in which each run of patches attends only to itself."""
    starts = [0, *accumulate(lengths)]
    query_starts, sizes = (torch.tensor(x, dtype=torch.int32, device=on) for x in (starts, lengths))
    unused = query_starts[:0]
    return Batch(unused, unused, AttentionMetadata(query_starts, sizes, starts, list(lengths)))
