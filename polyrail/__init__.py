"""One engine for running language models on any hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polyrail.core.options import EngineOptions
from polyrail.core.outputs import (
    Delta,
    EmbeddingOutput,
    EngineInfo,
    Output,
    RequestOutput,
    RerankOutput,
    Stats,
)
from polyrail.core.params import SamplingParams
from polyrail.errors import DeviceError, ModelError, OptionError, PolyrailError, RequestError
from polyrail.gc_pause import gc_paused
from polyrail.text.chat import Chat

if TYPE_CHECKING:
    from polyrail.core.api.async_engine import AsyncEngine
    from polyrail.core.api.engine import Engine
    from polyrail.core.requests.request import Request
    from polyrail.text.reply_parser import ReplyParser
    from polyrail.text.tokenizer import Tokenizer

    __version__: str

__all__ = [
    "AsyncEngine",
    "Chat",
    "Delta",
    "DeviceError",
    "EmbeddingOutput",
    "Engine",
    "EngineInfo",
    "EngineOptions",
    "ModelError",
    "OptionError",
    "Output",
    "PolyrailError",
    "ReplyParser",
    "Request",
    "RequestError",
    "RequestOutput",
    "RerankOutput",
    "SamplingParams",
    "Stats",
    "Tokenizer",
    "__version__",
]

# These are imported on first use, so that `polyrail --help` does not wait for torch or Jinja.
_LAZY_MODULES = {
    "AsyncEngine": "polyrail.core.api.async_engine",
    "Engine": "polyrail.core.api.engine",
    "Request": "polyrail.core.requests.request",
    "ReplyParser": "polyrail.text.reply_parser",
    "Tokenizer": "polyrail.text.tokenizer",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("polyrail")
    if name in _LAZY_MODULES:
        with gc_paused():
            return getattr(import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
