"""One engine for running language models on any hardware."""

from typing import TYPE_CHECKING, Any

from polyrail.core.outputs import Delta, Output, RequestOutput, Stats
from polyrail.core.params import SamplingParams
from polyrail.errors import DeviceError, ModelError, OptionError, PolyrailError, RequestError
from polyrail.gc_pause import gc_paused
from polyrail.text.chat import Chat

if TYPE_CHECKING:
    from polyrail.core.api.async_engine import AsyncEngine
    from polyrail.core.api.engine import Engine

__all__ = [
    "AsyncEngine",
    "Chat",
    "Delta",
    "DeviceError",
    "Engine",
    "ModelError",
    "OptionError",
    "Output",
    "PolyrailError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Stats",
]


def __getattr__(name: str) -> Any:
    # The engine brings torch with it, which `polyrail --help` should not wait for.
    if name == "Engine":
        with gc_paused():
            from polyrail.core.api.engine import Engine

        return Engine
    if name == "AsyncEngine":
        with gc_paused():
            from polyrail.core.api.async_engine import AsyncEngine

        return AsyncEngine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
