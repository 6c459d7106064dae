"""The names of an engine's adapters, and how long each adapter stays on the device."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch

from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.options import EngineOptions, check_adapter_name
from polyrail.errors import ModelError, OptionError, RequestError, suggest
from polyrail.models.decoder import Encoder, EncoderDecoder
from polyrail.models.general.decoder import GeneralDecoder
from polyrail.models.loading.adapter import Adapter
from polyrail.models.loading.hub import fetch_adapter
from polyrail.models.loading.loader import ModelSource
from polyrail.models.quantized.reshaping import unfuse_attention
from polyrail.models.registry import skeleton


@dataclass(frozen=True, eq=False)
class AdapterHandle:
    """An adapter stays on the device for as long as its name or a request refers to this."""

    adapter_id: int


class AdapterCatalog:
    def __init__(self, source: ModelSource, options: EngineOptions, dtype: torch.dtype) -> None:
        self._config, self._names = (
            source.config,
            source.model.names if _takes_adapters(source) else None,
        )
        self._unfused_blocks = source.model.unfused_blocks
        self._options, self._dtype, self._ids = options, dtype, count(1)
        self._by_name: dict[str, AdapterHandle] = {}
        self._sizes: dict[int, int] = {}
        self._unused: deque[int] = deque()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._by_name)

    def find(self, name: str) -> AdapterHandle:
        """Any thread may call it."""
        if (handle := self._by_name.get(name)) is None:
            advice = suggest(name, self.names) if self._by_name else "The engine has none loaded."
            raise RequestError(f"There is no adapter {name!r:.100}. {advice}")
        return handle

    def read(self, name: str, path: str | os.PathLike[str]) -> AdapterChange:
        """Downloads and checks an adapter. Any thread may call it."""
        check_adapter_name(name, path)
        self._check_vacant(name)
        if self._names is None:
            raise ModelError(
                "Only a decoder with a family of its own in Polyrail can run adapters for each "
                "request. Give one adapter as lora, without a name, to have it merged."
            )
        whole = skeleton(self._config)  # The engine's own model may be a shard.
        whole.names = self._names
        unfuse_attention(whole, self._unfused_blocks)
        updates = Adapter(fetch_adapter(os.fspath(path), self._options.hub)).unmerged(whole)
        for _, factors in updates.values():
            for at, (a, b) in factors.items():
                factors[at] = a.to(self._dtype), b.to(self._dtype)
        return AdapterChange(next(self._ids), updates)

    def add(self, name: str, change: AdapterChange, apply: Callable[[AdapterChange], None]) -> None:
        self._check_vacant(name)
        self.free_unused(apply)
        used, budget = sum(self._sizes.values()), self._options.lora_bytes
        if used + change.nbytes > budget:
            raise OptionError(
                f"The adapter {name!r} takes {change.nbytes / 1e6:.3g} MB, and others take "
                f"{used / 1e6:.3g} of the {budget / 1e6:.4g} MB that lora_memory allows. "
                "Unload one, or raise lora_memory."
            )
        apply(change)
        self._sizes[change.adapter_id] = change.nbytes
        self._by_name[name] = handle = AdapterHandle(change.adapter_id)
        weakref.finalize(handle, self._unused.append, change.adapter_id).atexit = False

    def remove(self, name: str) -> None:
        """New requests can no longer name it. Those that already have it finish with it."""
        self.find(name)
        del self._by_name[name]

    def free_unused(self, apply: Callable[[AdapterChange], None]) -> None:
        while self._unused:
            del self._sizes[adapter_id := self._unused.popleft()]
            apply(AdapterChange(adapter_id, {}))

    def _check_vacant(self, name: str) -> None:
        if name in self._by_name:
            raise OptionError(f"An adapter {name!r} is loaded. Unload it, or use another name.")


def _takes_adapters(source: ModelSource) -> bool:
    return not isinstance(source.model, Encoder | EncoderDecoder | GeneralDecoder)
