"""Compares the first replay of each kind of graph with an eager step, once for each card."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyrail.core.execution.device_graph import Outputs
from polyrail.devices import Device
from polyrail.devices.checking.checker import KIND, describe, save_verdict
from polyrail.errors import first_line, is_out_of_memory
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Layer

TOLERANCE = 0.05
"""Relative to a row's mean size. A library may choose another kernel while it is captured."""


class ReplayCheck:
    """Its methods return why a kind of graph must not be used, and the same on every rank."""

    def __init__(
        self,
        device: Device,
        model: Decoder,
        layers: list[Layer[Any]],
        all_ranks: Callable[[bool], bool],
    ) -> None:
        self._device, self._family, self._all_ranks = device, type(model).__name__, all_ranks
        kernels = {f"{one.op.provider} {describe(one.op)} {one.op.dtype}" for one in layers}
        self._model_key = f"{self._family} {sorted(kernels)}"
        self.pending: set[str] = set()
        """The kinds that have no verdict yet."""

    def recall(self, kind: str) -> str | None:
        store, key = self._device.store, f"{kind} {self._model_key}"
        if not store.get(KIND, key) and store.was_fatal(key):
            fault = "an earlier start died during a replay"
            save_verdict(self._device, key, self._subject(kind), "graph", fault)
        record = store.get(KIND, key)
        if not self._all_ranks(record is not None):
            self.pending.add(kind)
        return self._failure(kind, record.get("fault") if record else None)

    def run(
        self,
        kind: str,
        replay: Callable[[], Outputs],
        expected: Callable[[Outputs], Outputs],
        num_rows: int,
    ) -> str | None:
        """Only the first `num_rows` rows of each output count. The others are padding."""
        key = f"{kind} {self._model_key}"
        try:
            with self._device.store.attempting(key):
                replayed = tuple(output.clone() for output in replay())
                self._device.synchronize()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fault: str | None = f"a replay raised {type(error).__name__}: {first_line(error)}"
        else:
            pairs = zip(replayed, expected(replayed), strict=True)
            is_right = all(_is_close(ours[:num_rows], eager[:num_rows]) for ours, eager in pairs)
            fault = None if is_right else "a replay gave other results than an eager step"
        # It is saved first, since after a fault the device may refuse every call.
        save_verdict(self._device, key, self._subject(kind), "graph", fault)
        self.pending.remove(kind)
        return self._failure(kind, fault)

    def _subject(self, kind: str) -> str:
        return f"{kind} steps of {self._family}"

    def _failure(self, kind: str, fault: str | None) -> str | None:
        if self._all_ranks(fault is None):
            return None
        cause = fault or "on another rank"
        return f"The graphs for {self._subject(kind)} failed their check on this card ({cause})"


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual, expected = (one.float().nan_to_num(1e9, 1e9, -1e9) for one in (actual, expected))
    errors, sizes = (actual - expected).abs().sum(-1), expected.abs().sum(-1)
    return bool((errors <= TOLERANCE * sizes).all())
