"""The main program of a local worker. It ties itself to its parent before it imports torch."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

from polyrail.core.distributed.topology import SUPERVISOR
from polyrail.errors import PolyrailError
from polyrail.gc_pause import gc_paused

PR_SET_PDEATHSIG = 1


def main(entry_point: str, parent_pid: int, parent_rank: int, rank: int, port: int) -> None:
    signal.signal(signal.SIGINT, _interrupt_once)
    if sys.platform == "linux":  # Elsewhere the lifeline does this, unless the worker hangs.
        # Ranks that lose only their supervisor can still work together, and save their state.
        on_parent_death = signal.SIGINT if parent_rank == SUPERVISOR else signal.SIGKILL
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(on_parent_death))
    if os.getppid() == parent_pid:
        with gc_paused():
            from polyrail.core.distributed.job import run_local
        run_local(entry_point, rank, port)


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A supervisor repeats the signal.
    raise KeyboardInterrupt


if __name__ == "__main__":
    with suppress(PolyrailError, KeyboardInterrupt):  # The parent reports these.
        main(sys.argv[1], *map(int, sys.argv[2:]))
    # The parent kills a worker that succeeds. Python's shutdown can abort in a backend's threads.
    os._exit(1)
