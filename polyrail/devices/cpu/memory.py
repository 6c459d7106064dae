"""Where the native kernels' weights and outputs live."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy
import torch
from torch import Tensor

CACHE_LINE = 64


class Arena:
    """Zeroed memory on huge pages, so that streaming the weights does not thrash the TLB."""

    REGION = 64 << 20

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        size = math.ceil(count * dtype.itemsize / CACHE_LINE) * CACHE_LINE
        if self._region is None or self._used + size > len(self._region):
            self._region = mmap.mmap(-1, max(size, self.REGION), flags=mmap.MAP_PRIVATE)
            self._used = 0
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                self._region.madvise(mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + size
        return torch.frombuffer(self._region, dtype=dtype, count=count, offset=start)


class BufferPool:
    """Allocates output buffers, and reuses each once its tensor and all views of it are gone.

    Reuse keeps a step within the CPU's caches and avoids page faults. Buffers last as long as the
    pool, so a recorded call may keep pointing at one.
    """

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
        self._all: list[mmap.mmap] = []

    def empty(self, *shape: int) -> Tensor:
        size_class = (4 * math.prod(shape)).bit_length()
        idle = self._idle[size_class]
        if not idle:
            self._all.append(mmap.mmap(-1, 1 << size_class, flags=mmap.MAP_PRIVATE))
            idle.append(self._all[-1])
        buffer = idle.pop()
        loan = numpy.ndarray(shape, numpy.float32, buffer)
        weakref.finalize(loan, idle.append, buffer).atexit = False
        return torch.from_numpy(loan)
