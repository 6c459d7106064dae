"""Four vendors' builds of torch use `torch.cuda`. Only this module tells them apart."""

import re
from importlib import metadata

import torch

from polyrail.devices.contract import Probe
from polyrail.devices.probing import installed, probe_cards

VENDORS = {"nvidia": "NVIDIA", "rocm": "AMD", "dcu": "Hygon", "kunlun": "Kunlunxin"}
"""Each vendor's name, by the name of its plugin."""

HYGON_ARCHS = ("gfx926", "gfx928", "gfx936", "gfx938")
"""Hygon's first cards are gfx906, like some of AMD's, so only the torch build identifies them."""


def cuda_plugin() -> str | None:
    """The plugin whose cards `torch.cuda` drives, or None if this torch has no such backend."""
    if installed("torch_xmlir"):  # it takes over a torch that calls itself a CUDA build
        return "kunlun"
    if torch.version.hip:
        return "dcu" if _built_with_dtk() or _has_hygon_card() else "rocm"
    return "nvidia" if torch.version.cuda else None


def probe_cuda(plugin: str, build: str, driver: str, visibility: str) -> Probe:
    """Probes for a plugin's cards without touching another vendor's runtime.

    `build` names the build of torch that the plugin needs.
    """
    owner = cuda_plugin()
    if owner == plugin:
        return probe_cards(torch.cuda, driver, visibility)
    if owner is None:
        return Probe(False, f"torch {torch.__version__} cannot drive these cards; install {build}")
    found = f"this torch drives {VENDORS[owner]} cards (--device {owner})"
    return Probe(False, f"{found}; for {VENDORS[plugin]} cards, install {build}")


def hip_arch(index: int) -> str:
    """Returns the card's architecture, such as `gfx90a`, without its feature suffixes."""
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


def _built_with_dtk() -> bool:
    """Whether torch has a version like 2.9.0+das.opt1.dtk2604, if only in its package metadata."""
    versions = [torch.__version__, *(one.version for one in metadata.distributions(name="torch"))]
    return any(re.search(r"\+.*(das|dtk)", version) for version in versions)


def _has_hygon_card() -> bool:
    return torch.cuda.is_available() and hip_arch(0) in HYGON_ARCHS
