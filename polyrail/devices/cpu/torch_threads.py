"""torch has one thread count for the whole process. The newest open device sets it."""

import os

import torch


class TorchThreads:
    def __init__(self) -> None:
        self._claims: dict[object, int] = {}
        self._unclaimed = 1
        self._process: int | None = None

    def claim(self, threads: int) -> object:
        self._process = self._process or os.getpid()
        if not self._claims:
            self._unclaimed = torch.get_num_threads()
        self._claims[claim := object()] = threads
        self._apply()
        return claim

    def release(self, claim: object) -> None:
        if self._claims.pop(claim, None):
            self._apply()

    def _apply(self) -> None:
        # After a fork, OpenMP would wait for ever on threads that stayed with the parent.
        is_forked = os.getpid() != self._process
        wanted = next(reversed(self._claims.values()), self._unclaimed)
        torch.set_num_threads(1 if is_forked else wanted)


TORCH_THREADS = TorchThreads()
