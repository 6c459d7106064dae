"""Looks for a vendor's package and cards, and says in one line what is missing."""

import re
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from polyrail.devices.contract import Probe
from polyrail.errors import first_line


def installed(module: str) -> bool:
    """Whether the module can be found. This imports its parent packages but not the module."""
    try:
        return sys.modules.get(module) is not None or find_spec(module) is not None
    except ImportError:
        return False


def import_failure(module: str) -> str | None:
    """Imports a vendor's package and returns why that failed, or None. Some even call `exit`."""
    if not installed(module):
        return f"{module} is not installed"
    try:
        import_module(module)
    except (Exception, SystemExit) as error:
        return f"{module} does not load ({first_line(error)})"
    return None


def probe_cards(runtime: Any, driver: str, visibility: str) -> Probe:
    """`runtime` is a module like `torch.cuda`, and `visibility` the variable that hides cards."""
    with warnings.catch_warnings(record=True) as complaints:  # torch warns of an old driver
        warnings.simplefilter("always")
        count = runtime.device_count() if runtime.is_available() else 0
    if count:
        return Probe(True, f"{count} x {runtime.get_device_properties(0).name}")
    cause = f" ({_first_sentence(str(complaints[0].message))})" if complaints else ""
    return Probe(False, f"torch finds no card{cause}; install {driver}, and check {visibility}")


def _first_sentence(text: str) -> str:
    return re.split(r"[.!]\s|\n", text)[0]
