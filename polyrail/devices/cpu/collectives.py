"""Collectives through shared memory, for ranks on one host.

The memory is an anonymous file (memfd), so it is freed however the ranks exit. Each rank also keeps
a pipe open, whose closing tells the others that the rank has gone. The ranks open one another's
descriptors through /proc.
"""

import mmap
import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.kernel import Kernel
from polyrail.ops.collectives import Collective

Address = list[int]
"""A process id, one of its file descriptors, and the device and inode of that file."""
NOWHERE = [0, 0, 0, 0]


class SharedMemoryLink:
    """The shared memory and pipes of one group of ranks.

    If any rank fails to open them, `board` is None on every rank.
    """

    def __init__(self, peers: ops.Peers, calls: Any) -> None:
        self.board: Any = None
        self._held = ExitStack()
        # These are not closed at exit, because a thread may still be waiting on them.
        weakref.finalize(self, self._held.close).atexit = False
        watched, lifeline = os.pipe()
        self._held.callback(os.close, watched)
        peers.links.enter_context(os.fdopen(lifeline, "wb"))
        # Closing the pipe is not signal enough, because a forked child would keep it open.
        peers.links.callback(os.write, lifeline, b"!")

        size, memory, board = calls.board_bytes(peers.size), NOWHERE, None
        with suppress(AttributeError, OSError):  # only Linux has memfd_create
            if peers.rank == 0:
                self._held.callback(os.close, made := os.memfd_create("polyrail"))
                os.ftruncate(made, size)
                memory = _address(made)
        offers = _from_all([memory, _address(watched)], peers)
        with suppress(OSError):
            lifelines = [self._open(pipe, os.O_RDONLY | os.O_NONBLOCK) for _, pipe in offers]
            self._memory = mmap.mmap(self._open(offers[0][0], os.O_RDWR), size)
            mapped = torch.frombuffer(self._memory, dtype=torch.uint8)
            board = calls.Board(mapped, peers.rank, lifelines)
        if all(_from_all(int(board is not None), peers)):
            self.board = board

    def _open(self, address: Address, flags: int) -> int:
        process, descriptor, *identity = address
        path = Path(f"/proc/{process}/fd/{descriptor}")
        # If that rank is in another container, the same process id and descriptor name a different
        # file.
        if _identity(path.stat()) != identity:
            raise FileNotFoundError(path)
        self._held.callback(os.close, opened := os.open(path, flags))
        return opened


LINKS: weakref.WeakKeyDictionary[ops.Peers, SharedMemoryLink] = weakref.WeakKeyDictionary()


class SharedMemoryCollective(Kernel, Collective):
    @property
    def board(self) -> Any:
        """The shared memory. The ranks set it up together as they bind their first collective."""
        if self.peers not in LINKS:
            LINKS[self.peers] = SharedMemoryLink(self.peers, self.native.calls)
        return LINKS[self.peers].board

    def unsupported(self) -> str | None:
        if not self.peers.one_host:
            return "the ranks are not on one host"
        return None if self.board else "the ranks cannot share memory"


class AllReduce(SharedMemoryCollective, ops.AllReduce):
    def __call__(self, x: Tensor) -> Tensor:
        out = self.native.output(*x.shape)
        self.call("all_reduce", self.board, x, out)
        return out


class AllGather(SharedMemoryCollective, ops.AllGather):
    def __call__(self, x: Tensor) -> Tensor:
        out = self.native.output(x.shape[0], sum(self.widths))
        self.call("all_gather", self.board, self.widths, x, out)
        return out


class Localize(Kernel, ops.Localize):
    def __call__(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, held = self.indices(ids.shape[0]), self.native.output(ids.shape[0])
        self.call("localize", ids, self.start, self.stop, rows, held)
        return rows, held


COLLECTIVES = (AllReduce, AllGather, Localize)


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_dev, status.st_ino]


def _address(descriptor: int) -> Address:
    return [os.getpid(), descriptor, *_identity(os.fstat(descriptor))]


def _from_all(numbers: Any, peers: ops.Peers) -> list[Any]:
    mine = torch.tensor([numbers])
    each = [torch.empty_like(mine) for _ in range(peers.size)]
    peers.group.allgather([each], [mine]).wait()
    return torch.cat(each).tolist()
