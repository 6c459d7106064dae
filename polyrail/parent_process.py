"""Ties a child process to its parent."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1


def signal_when_parent_ends(number: signal.Signals) -> None:
    """Only Linux can do this. There, the parent is the thread that started this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(number))
