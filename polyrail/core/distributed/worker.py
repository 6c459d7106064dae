"""The program of a worker that rank 0 starts on its own host."""

import ctypes
import logging
import os
import signal
import sys

from polyrail.gc_pause import gc_paused

PR_SET_PDEATHSIG = 1


def main(parent: int, rank: int, port: int) -> None:
    if sys.platform == "linux":  # elsewhere the lifeline does it, unless the worker hangs
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        return
    logging.getLogger("polyrail").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    with gc_paused():
        from polyrail.core.parallel.follower import follow_parent

    follow_parent(rank, port)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
