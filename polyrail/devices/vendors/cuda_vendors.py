"""Many vendors' builds of torch use `torch.cuda`. Only this module tells them apart."""

import os
import re
from importlib import metadata

import torch

from polyrail.devices.contract import Probe
from polyrail.devices.probing import Found, PartialProbe, installed, probe_cards
from polyrail.devices.vendors.architectures import has_cuda_code, has_hip_code

VENDORS = {
    "nvidia": "NVIDIA",
    "rocm": "AMD",
    "dcu": "Hygon",
    "kunlun": "Kunlunxin",
    "metax": "MetaX",
    "iluvatar": "Iluvatar",
}
"""Each vendor's name, by the name of its plugin."""

HYGON_ARCHS = ("gfx926", "gfx928", "gfx92a", "gfx936", "gfx938", "gfx946")
"""Hygon's first cards are gfx906, like some of AMD's, so only the torch build identifies them."""


def cuda_plugin() -> str | None:
    """The plugin whose cards `torch.cuda` drives, or None if there is no such plugin."""
    if installed("torch_xmlir"):  # it takes over a torch that calls itself a CUDA build
        return "kunlun"
    if torch.version.hip:
        return "dcu" if tagged_version("das|dtk") or _has_hygon_card() else "rocm"
    if not torch.version.cuda or _is_alibaba_ppu():
        return None
    if getattr(torch.version, "maca", None) or tagged_version("metax"):
        return "metax"
    if hasattr(torch, "corex") or tagged_version("corex"):
        return "iluvatar"
    return "nvidia"


def probe_cuda(plugin: str, build: str, driver: str, visibility: str) -> Probe:
    """Probes for a plugin's cards without touching another vendor's runtime.

    `build` names the build of torch that the plugin needs.
    """
    owner = cuda_plugin()
    if owner == plugin:
        probe = probe_cards(torch.cuda, driver, visibility)
        return _check_code(plugin, probe, build, visibility) if probe.available else probe
    if owner is not None:
        found = f"this torch drives {VENDORS[owner]} cards (--device {owner})"
    elif _is_alibaba_ppu():
        found = "PPU_SDK is set, so this torch drives Alibaba's PPUs, which have no plugin"
    else:
        return Probe(False, f"torch {torch.__version__} cannot drive these cards; install {build}")
    return Probe(False, f"{found}; for {VENDORS[plugin]} cards, install {build}")


def hip_arch(index: int) -> str:
    """Returns the card's architecture, such as `gfx90a`, without its feature suffixes."""
    return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]


def tagged_version(tag: str) -> str | None:
    """torch's version, if the pattern `tag` follows its plus sign, as in 2.9.0+das.opt1.dtk2604.

    Some vendors tag only the package's metadata.
    """
    versions = [torch.__version__, *(one.version for one in metadata.distributions(name="torch"))]
    return next((str(one) for one in versions if re.search(rf"\+.*({tag})", one)), None)


def _check_code(plugin: str, probe: Probe, build: str, visibility: str) -> Probe:
    """Refuses the current card if torch has no code for it. torch would fail at its first op."""
    lacking = {
        index: arch
        for index in range(torch.cuda.device_count())
        if (arch := _arch_without_code(plugin, index))
    }
    if not lacking:
        return probe
    if (current := torch.cuda.current_device()) not in lacking:
        cards = ", ".join(f"card {index} ({arch})" for index, arch in lacking.items())
        return Probe(True, f"{probe.detail}, but torch has no code for {cards}")
    card = f"{torch.cuda.get_device_properties(current).name} ({lacking[current]})"
    built_for = ", ".join(torch.cuda.get_arch_list())
    cure = f"install {build} that includes {lacking[current]}"
    if len(lacking) < torch.cuda.device_count():
        cure += f", or hide card {current} with {visibility}"
    cause = f"torch {torch.__version__} has no code for the {card}, only for {built_for}"
    return PartialProbe(False, f"{cause}; {cure}", Found.CARD)


def _arch_without_code(plugin: str, index: int) -> str | None:
    """Other vendors' builds may list architectures that they only imitate, so those pass."""
    if plugin == "nvidia":
        card = torch.cuda.get_device_properties(index)
        if not has_cuda_code(torch.cuda.get_arch_list(), card.major, card.minor):
            return f"sm_{card.major}{card.minor}"
    if plugin == "rocm" and not has_hip_code(torch.cuda.get_arch_list(), hip_arch(index)):
        return hip_arch(index)
    return None


def _has_hygon_card() -> bool:
    return torch.cuda.is_available() and hip_arch(0) in HYGON_ARCHS


def _is_alibaba_ppu() -> bool:
    """Its torch may carry no tag, but its SDK's setup script exports this variable."""
    return bool(torch.version.cuda) and "PPU_SDK" in os.environ
