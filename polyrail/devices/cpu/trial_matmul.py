"""A matmul for tuning to time. Its weights rotate through a pool, to stay out of the caches."""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from polyrail.devices.cpu.memory import Arena
from polyrail.devices.cpu.native import Native

COMPACT = "compact bfloat16"
QUANTIZED = {"int4": (4, 32), "int8": (8, 128)}
"""The bits and the group size of each kind of quantised weight. Other kinds are named by dtype."""

INPUTS = 2048
OUTPUTS_A_THREAD = 512
MOST_ROWS_AT_FULL_WIDTH = 64
"""With more rows a call gets a quarter of the outputs, which keeps it to a few milliseconds."""
POOL_BYTES_A_THREAD, MOST_POOL_BYTES = 64 << 20, 1 << 30
FILLER = 0x1C
"""Repeated, this byte is a small and normal number in every float type."""


def pool_bytes(threads: int) -> int:
    one_weight = 4 * INPUTS * OUTPUTS_A_THREAD * threads  # in float32
    return max(min(POOL_BYTES_A_THREAD * threads, MOST_POOL_BYTES), one_weight)


class TrialMatmul:
    """It allocates nothing before its first call, so choices that are cached cost no memory."""

    def __init__(self, native: Native, kind: str) -> None:
        self._native, self.kind = native, kind
        self._weights: dict[int, Iterator[Tensor]] = {}
        self._inputs = cache(_inputs)

    def __call__(self, tuning: Any, rows: int) -> Tensor:
        native = self._native
        outputs = OUTPUTS_A_THREAD * native.threads // (4 if rows > MOST_ROWS_AT_FULL_WIDTH else 1)
        if outputs not in self._weights:
            self._weights.clear()  # They share the pool.
            self._weights[outputs] = self._fill_pool(outputs)
        x, weight = self._inputs(rows), next(self._weights[outputs])
        out = torch.empty(rows, outputs, dtype=torch.float32, device="cpu")
        if self.kind in QUANTIZED:
            native.call(
                "quantized_linear", tuning, self._layout(outputs), x, weight, None, None, out
            )
        else:
            name = "compact_linear" if self.kind == COMPACT else "linear"
            native.call(name, tuning, x, weight, None, None, False, out)
        return out

    @cached_property
    def _pool(self) -> Tensor:
        return Arena().zeros(pool_bytes(self._native.threads), torch.uint8).fill_(FILLER)

    def _fill_pool(self, outputs: int) -> Iterator[Tensor]:
        """Cuts the pool into weights, and returns them in rotation."""
        dtype = torch.uint8
        if self.kind in QUANTIZED:
            size = self._layout(outputs).size()
        elif self.kind == COMPACT:
            # The same values as the dense weights, since the two layouts' results are compared.
            filled = torch.full((outputs, 2 * INPUTS), FILLER, dtype=torch.uint8, device="cpu")
            dense = filled.view(torch.bfloat16)
            size = self._native.calls.compact_size(dense, False)
        else:
            dtype = getattr(torch, self.kind)
            size = INPUTS * outputs * dtype.itemsize
        weights = self._pool[: len(self._pool) // size * size].view(-1, size)
        if self.kind == COMPACT:
            self._native.call("pack_compact", dense, False, weights[0])
            weights[1:] = weights[0]
        return cycle(weights.view(dtype).unbind())

    def _layout(self, outputs: int) -> Any:
        scheme = *QUANTIZED[self.kind], True, False, "float16"
        return self._native.calls.quantized_layout(INPUTS, outputs, False, *scheme, 1)


def _inputs(rows: int) -> Tensor:
    return torch.linspace(1, 2, rows * INPUTS, dtype=torch.float32, device="cpu").view(rows, -1)
