"""Looks for a vendor's package and cards, and says in one line what is missing."""

import re
import sys
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from polyrail.devices.contract import Probe
from polyrail.errors import first_line


class Found(Enum):
    """How much of an unavailable device is there."""

    RUNTIME = auto()
    """The vendor's build of torch, but no card."""
    CARD = auto()
    """A card, which this torch cannot use."""


@dataclass(frozen=True)
class PartialProbe(Probe):
    """The probe of a device that is unavailable although a part of it was found."""

    found: Found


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
    cure = f"install {driver}, and check {visibility}"
    return PartialProbe(False, f"torch finds no card{cause}; {cure}", Found.RUNTIME)


def probe_package(package: str, torch_type: str, cure: str, driver: str, visibility: str) -> Probe:
    """Probes for the cards of a vendor whose `package` adds the module `torch.<torch_type>`."""
    if failure := import_failure(package):
        return Probe(False, f"{failure}; install {cure}")
    return probe_cards(getattr(torch, torch_type), driver, visibility)


def package_version(package: str) -> str:
    """The version of an imported package, from its metadata if it has no `__version__`."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    return next((one.version for one in metadata.distributions(name=package)), "unknown")


def _first_sentence(text: str) -> str:
    return re.split(r"[.!]\s|\n", text)[0]
