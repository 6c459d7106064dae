"""The adapters on one rank's device, and the message that loads or frees one on every rank."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, pairwise
from typing import NamedTuple, Self

import safetensors.torch

from polyrail import ops
from polyrail.core.execution.buffers import Buffer
from polyrail.core.execution.records import ModelInput
from polyrail.models.decoder import Decoder
from polyrail.models.layers.adapters import LayerAdapters, StepSlots
from polyrail.models.layers.basic import Linear
from polyrail.models.loading.adapter import LayerUpdate
from polyrail.ops.lora import NO_ADAPTER

MESSAGE_START = b"adapter"


class AdapterChange(NamedTuple):
    adapter_id: int
    updates: dict[str, LayerUpdate]
    """By the layer's path, unsharded and in the engine's dtype. With none, the adapter is freed."""

    @property
    def nbytes(self) -> int:
        pairs = (pair for update in self.updates.values() for pair in update.factors.values())
        return sum(a.nbytes + b.nbytes for a, b in pairs)

    def to_bytes(self) -> bytes:
        """The weights go along, so that only the first rank has to be able to read the files."""
        layers = {path: (one.heights, list(one.factors)) for path, one in self.updates.items()}
        tensors = {
            f"{path} {at} {letter}": factor.contiguous()
            for path, update in self.updates.items()
            for at, factors in update.factors.items()
            for letter, factor in zip("ab", factors, strict=True)
        }
        head = json.dumps([self.adapter_id, layers]).encode()
        return MESSAGE_START + head + b"\n" + safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, message: bytes) -> Self:
        head, _, content = message.removeprefix(MESSAGE_START).partition(b"\n")
        (adapter_id, layers), tensors = json.loads(head), safetensors.torch.load(content)
        updates = {}
        for path, (heights, changed) in layers.items():
            factors = {at: (tensors[f"{path} {at} a"], tensors[f"{path} {at} b"]) for at in changed}
            updates[path] = LayerUpdate(heights, factors)
        return cls(adapter_id, updates)


class LoadedAdapters:
    def __init__(self, model: Decoder, registry: ops.OpRegistry, max_tokens: int) -> None:
        self._model, self._registry = model, registry
        self.slot_of: dict[int, int] = {}
        self._layers: dict[Linear, LayerAdapters] = {}
        self._slots, self._buffer = StepSlots(), Buffer((max_tokens,), registry.device)

    def apply(self, change: AdapterChange) -> None:
        """A load that fails leaves the other adapters as they were."""
        try:
            if change.updates:
                self._add(change)
            else:
                self._remove(change.adapter_id)
        except Exception:
            self._remove(change.adapter_id)
            raise
        finally:
            for layer, adapters in list(self._layers.items()):
                if adapters.is_empty:
                    del self._layers[layer], layer.request_adapters
                else:
                    adapters.prepare(max(self.slot_of.values()) + 1)

    @contextmanager
    def in_use(self, step: ModelInput) -> Iterator[None]:
        """Outside this block, the model is the base model and pays nothing for adapters."""
        assert step.adapter_ids is not None
        slots: list[int] = []
        for one, (start, end) in zip(step.adapter_ids, pairwise(step.query_starts), strict=True):
            slots += [self.slot_of[one] if one else NO_ADAPTER] * (end - start)
        self._slots.of_tokens = self._buffer.upload(slots)
        try:
            # Through `vars`, to skip the type checks of a module's setter on every step.
            for layer, adapters in self._layers.items():
                vars(layer)["adapted_forward"] = adapters.adapted
            yield
        finally:
            for layer in self._layers:
                vars(layer)["adapted_forward"] = None

    def _add(self, change: AdapterChange) -> None:
        slot = next(slot for slot in count() if slot not in self.slot_of.values())
        self.slot_of[change.adapter_id] = slot
        on_this_stage = dict(self._model.named_modules())
        for path, (heights, factors) in change.updates.items():
            if isinstance(layer := on_this_stage.get(path), Linear):
                if layer not in self._layers:
                    self._layers[layer] = LayerAdapters(layer, heights, self._slots, self._registry)
                    # As a submodule, it is among the layers that graph capture knows.
                    layer.request_adapters = self._layers[layer]
                self._layers[layer].add(slot, factors)

    def _remove(self, adapter_id: int) -> None:
        if (slot := self.slot_of.pop(adapter_id, None)) is not None:
            for adapters in self._layers.values():
                adapters.remove(slot)
