from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from polyrail.ops.base import Op

NO_ADAPTER = -1


@dataclass(frozen=True, kw_only=True)
class SegmentedLora(Op):
    """Adds to each token's output of a linear layer the low-rank update of that token's adapter.

    The layer may fuse several projections, whose outputs have the widths `splits`. An adapter has
    a rank of its own for each of them, which is 0 if it leaves the projection as it is.
    """

    name = "segmented_lora"
    capturable = False  # The reference reads the table on the host.

    in_features: int
    splits: tuple[int, ...]
    max_rank: int

    def __call__(
        self, y: Tensor, x: Tensor, slots: Tensor, table: Tensor, weights: Tensor
    ) -> Tensor:
        """Returns `y + x @ A.T @ B.T`, as [tokens, sum(splits)].

        `slots` is [tokens], with a row of the table or `NO_ADAPTER`. `table` is
        [slots, 2 * len(splits)], with an offset into the flat `weights` and a rank for each
        projection. There lies A as [rank, in_features], and after it B.T as [rank, width].
        """
        out, starts = y.clone(), [0, *accumulate(self.splits)]
        slot_of, entries = slots.tolist(), table.tolist()
        for slot in sorted(set(slot_of) - {NO_ADAPTER}):
            own = [row for row, its_slot in enumerate(slot_of) if its_slot == slot]
            rows = torch.tensor(own, device=x.device)
            for part, width in enumerate(self.splits):
                offset, rank = entries[slot][2 * part : 2 * part + 2]
                if rank:
                    both = weights[offset : offset + rank * (self.in_features + width)].float()
                    a, b = both.split([rank * self.in_features, rank * width])
                    update = x[rows].float() @ a.view(rank, -1).T @ b.view(rank, -1)
                    columns = slice(starts[part], starts[part + 1])
                    out[rows, columns] = (y[rows, columns].float() + update).to(y.dtype)
        return out
