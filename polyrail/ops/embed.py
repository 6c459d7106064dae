from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Picks rows of a table, which holds either weights or activations."""

    name = "embed"

    def __call__(self, ids: Tensor, table: Tensor) -> Tensor:
        """[tokens], [entries, width] -> [tokens, width]."""
        return functional.embedding(ids, table).to(self.activation_dtype)
