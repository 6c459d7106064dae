"""The sampling contract, around torch-npu's top-k/top-p filter.

That op's `k` stops at 1024 and cannot be off for one row, and the host does not know the rows'
settings. So top-k is a threshold found here, and the op applies top-p.
"""

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.vendors.ascend.vendor import A2_AND_A3, Kernel, npu


class Sample(Kernel, ops.Sample):
    def unsupported(self) -> str | None:
        return self.lacks("npu_top_k_top_p", A2_AND_A3, optional="k")

    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        temperature, top_k, top_p, min_p, uniform = settings[:, :, None].unbind(1)
        best, greedy = logits.max(-1, keepdim=True)
        usable = best.isfinite()
        scores = (logits.float() - best) / torch.where(temperature > 0, temperature, 1)
        scores = scores.masked_fill(~_among_best(logits, top_k), -torch.inf)
        scores = scores.masked_fill(~usable, 0)

        dropped = npu.npu_top_k_top_p(scores, top_p[:, 0].contiguous()) == -torch.inf
        # The op may drop some of the tokens that tie with the last one kept, but the contract keeps
        # them all.
        floor = logits.masked_fill(dropped & (top_p < 1), torch.inf).amin(-1, keepdim=True)

        weights = scores.exp()
        cumulative = (weights * ((logits >= floor) & (weights >= min_p))).cumsum(-1)
        drawn = (cumulative <= uniform * cumulative[:, -1:]).sum(-1, keepdim=True)
        tokens = torch.where(temperature > 0, drawn, greedy)
        return torch.where(usable, tokens, ops.NO_TOKEN).squeeze(1).int()


def _among_best(logits: Tensor, k: Tensor) -> Tensor:
    """Masks the logits that are at least their row's k-th best. A `k` of 0 keeps them all.

    The threshold is found by a binary search over the bits of the floats.
    """
    integers = torch.int32 if logits.dtype == torch.float32 else torch.int16
    lowest = torch.iinfo(integers).min
    bits = logits.view(integers).int()
    ranks = torch.where(bits < 0, lowest - bits, bits)  # integers that sort as the floats do
    wanted = torch.where(k > 0, k, logits.shape[1])
    floor = torch.full_like(k, lowest, dtype=torch.int64)
    for bit in reversed(range(torch.iinfo(integers).bits)):
        higher = floor + (1 << bit)
        enough = (ranks >= higher.int()).sum(-1, keepdim=True) >= wanted
        floor = torch.where(enough, higher, floor)
    return ranks >= floor.int()
