"""The collective ops of tensor parallelism. All ranks make the same calls in the same order.

The backward pass of each reference is its adjoint. So if the loss is the sum of the ranks' losses,
a weight's gradient is the sum of its gradients on the ranks that hold it.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.base import Op


class Peers:
    """The ranks of a torch.distributed process group."""

    def __init__(self, group: Any, one_host: bool = False) -> None:
        self.group, self.one_host = group, one_host
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.links = ExitStack()
        """Resources that kernels have opened between the ranks, such as pipes.

        `close` frees them.
        """

    def close(self) -> None:
        """Closes the links, from any thread.

        Every rank that is waiting on one then stops waiting.
        """
        self.links.close()


@dataclass(frozen=True, kw_only=True)
class Collective(Op):
    capturable = False  # unless the device says that it `captures_collectives`
    # The reference already calls the vendor's library, such as NCCL.
    wants_kernel = False

    peers: Peers


@dataclass(frozen=True, kw_only=True)
class AllReduce(Collective):
    name = "all_reduce"

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, width] -> its sum over the ranks, the same on each."""
        total: Tensor = _Sum.apply(x, self.peers)  # type: ignore[no-untyped-call]
        return total


@dataclass(frozen=True, kw_only=True)
class AllGather(Collective):
    name = "all_gather"

    widths: tuple[int, ...]
    """The number of columns that each rank contributes."""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, this rank's width] -> the columns of all ranks, in their order."""
        joined: Tensor = _Join.apply(x, self.peers, self.widths)  # type: ignore[no-untyped-call]
        return joined


@dataclass(frozen=True, kw_only=True)
class Localize(Op):
    """Maps token ids to the rows of one rank's shard of a vocabulary-parallel embedding."""

    name = "localize"
    wants_kernel = False

    start: int
    stop: int

    def __call__(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens] -> local row numbers and a float32 mask, each [tokens].

        An id outside `start:stop` gets the nearest row and a mask of 0. The others get a mask of 1.
        """
        nearest = ids.clamp(self.start, self.stop - 1)
        return nearest - self.start, (nearest == ids).float()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, peers: Peers) -> Tensor:
        context.peers = peers
        return _summed(x, peers)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _summed(gradients[0], context.peers), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, peers: Peers, widths: tuple[int, ...]) -> Tensor:
        context.peers, context.widths = peers, widths
        # Backends gather only tensors of one shape.
        mine = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(mine) for _ in widths]
        peers.group.allgather([parts], [mine]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        parts = _summed(gradients[0], context.peers).split(context.widths, dim=1)
        return parts[context.peers.rank], None, None


def _summed(x: Tensor, peers: Peers) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    peers.group.allreduce([total]).wait()
    return total
