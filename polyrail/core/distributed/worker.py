"""The main program of a local worker. It ties itself to its parent before it imports torch."""

import os
import signal
import sys
from contextlib import suppress

from polyrail.core.distributed.topology import SUPERVISOR
from polyrail.errors import PolyrailError
from polyrail.gc_pause import gc_paused
from polyrail.parent_process import signal_when_parent_ends


def main(entry_point: str, parent_pid: int, parent_rank: int, rank: int, port: int) -> None:
    signal.signal(signal.SIGINT, _interrupt_once)
    # Ranks that lose only their supervisor can still work together, and save their state.
    signal_when_parent_ends(signal.SIGINT if parent_rank == SUPERVISOR else signal.SIGKILL)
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
