"""What the engine and the loader know of every family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from polyrail.models.config import Config
from polyrail.models.layers import Embedding, Linear


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a family's checkpoints keep each layer. `{}` stands for a block's number."""

    layers: Mapping[str, str | tuple[str, ...]]
    """A tuple names the stored parts of a fused layer, in the order of its splits."""
    prefix: str
    """Some checkpoints put this before their names, and some do not."""
    transposed: tuple[str, ...] = ()
    """Layers whose weight is stored as [in_features, out_features]."""
    ignored: tuple[str, ...] = ()
    """Endings of stored tensors that are not weights."""


class Decoder(nn.Module):
    """`forward(batch)` gives the final hidden state of every token, and `head` the logits.

    A forward pass holds only layers and views and never reads a value, so it can be captured.
    """

    names: ClassVar[WeightNames]
    tied_by_default: ClassVar[bool]
    context_length: int

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.vocab_size = config.size("vocab_size")
        tied = config.flag("tie_word_embeddings", self.tied_by_default)
        self.embedding = None if tied else Embedding(self.vocab_size, width)
        self.head = Linear(width, [self.vocab_size], bias=False)

    def embed(self, ids: Tensor) -> Tensor:
        return self.head.lookup(ids) if self.embedding is None else self.embedding.forward(ids)
