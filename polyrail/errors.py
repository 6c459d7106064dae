"""Every error that Polyrail raises on purpose. A message names the cause and the cure."""

import difflib
import subprocess
from collections.abc import Iterable


class PolyrailError(Exception):
    """The base of all Polyrail errors."""


class OptionError(PolyrailError, ValueError):
    """An engine option or a command's argument cannot be used."""


class RequestError(PolyrailError, ValueError):
    """One request cannot be served. Other requests go on."""


class ModelError(PolyrailError):
    """A model cannot be found, read or run."""


class DeviceError(PolyrailError):
    """A device is unknown, absent or out of memory."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device's allocator raised it. Some vendors' raise a plain `RuntimeError`."""
    says_so = isinstance(error, RuntimeError) and "out of memory" in first_line(error).lower()
    return says_so or type(error).__name__ == "OutOfMemoryError"


def is_host_error(error: BaseException) -> bool:
    """Whether the host lacked something, such as disk space or a compiler, that it may get."""
    kinds = OSError, MemoryError, ImportError, subprocess.SubprocessError
    phrases = "allocate memory", "C compiler"  # torch and Triton raise a plain `RuntimeError`
    return isinstance(error, kinds) or any(phrase in first_line(error) for phrase in phrases)
