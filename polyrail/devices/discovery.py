"""Finds the installed plugins. A broken one is reported, and never stops the others."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from polyrail.devices.contract import CONTRACT_VERSION, Claim, Device, Hooks
from polyrail.devices.probing import Found, PartialProbe
from polyrail.errors import DeviceError, OptionError, first_line

logger = logging.getLogger(__name__)

GROUP = "polyrail.devices"
ALIASES = {"cuda": "nvidia", "npu": "ascend", "hygon": "dcu"}
"""The names that other engines use for a device."""


@dataclass(frozen=True)
class Finding:
    name: str
    available: bool
    detail: str
    device: type[Device] | None = None
    found: Found | None = None
    """How much of the device is there, if it is not available."""


def survey() -> list[Finding]:
    """Every plugin, in the order that `auto` prefers them."""
    findings = [_examine(entry) for entry in entry_points(group=GROUP)]
    return sorted(findings, key=_preference)


def open_device(
    name: str, threads: int | None = None, device_ids: Sequence[int] | None = None
) -> Device:
    """Opens a device for a process that is the only rank."""
    device = find_device(name)
    card = choose_cards(device, device_ids, 1)[0] if device_ids else None
    return device(Claim(threads=threads, card=card))


def choose_cards(
    device: type[Device], wanted: Sequence[int] | None, ranks: int
) -> list[int | None]:
    """Returns the index of the card that each rank on this host uses."""
    if (visible := device.cards()) is None:
        if wanted:
            raise OptionError(f"{device.name} has no cards to choose from. Leave device_ids unset.")
        return [None] * ranks
    seen = f"{device.name} shows {visible} card{'s' * (visible != 1)}"
    check = f", or check {device.visibility}" if device.visibility else ""
    if not wanted and ranks > visible:
        raise OptionError(
            f"{ranks} ranks need a card each, and {seen}. "
            f"Keep tp x pp x dp to {visible} a host{check}."
        )
    if wanted and len(wanted) != ranks:
        raise OptionError(
            f"device_ids names {len(wanted)} cards, and this host runs {ranks} of the ranks "
            "(tp x pp x dp). Name one card for each."
        )
    if wanted and max(wanted) >= visible:
        raise OptionError(
            f"device_ids names the card {max(wanted)}, and {seen}. "
            f"Ids count the visible cards from 0: lower it{check}."
        )
    return list(wanted or range(ranks))


def find_device(name: str) -> type[Device]:
    findings = survey()
    if not findings:
        raise DeviceError("No device plugin is installed. Install Polyrail with `pip install .`.")
    by_name = {finding.name: finding for finding in findings}
    choices = ", ".join(["auto", *by_name])
    by_name = _by_alias(by_name) | by_name | {"auto": findings[0]}
    if not isinstance(name, str) or name not in by_name:
        raise DeviceError(f"Unknown device {name!r}. Choose from: {choices}.")
    finding = by_name[name]
    if finding.device is None or not finding.available:
        raise DeviceError(
            f"The device {finding.name!r} is not available: {finding.detail}. "
            "`polyrail devices` lists the others."
        )
    if name == "auto":
        for other in findings:
            if other.found is Found.CARD:
                logger.warning("Running on %s, not %s: %s.", finding.name, other.name, other.detail)
    return finding.device


def _by_alias(by_name: dict[str, Finding]) -> dict[str, Finding]:
    """An alias that is a torch device type, as `cuda` is, means whichever vendor has that type."""
    aliases = {alias: by_name[name] for alias, name in ALIASES.items() if name in by_name}
    for finding in reversed(by_name.values()):  # so that the preferred one comes last, and stays
        torch_type = getattr(finding.device, "torch_type", None)
        if torch_type in ALIASES and (finding.available or finding.found):
            aliases[torch_type] = finding
    return aliases


def _examine(entry: EntryPoint) -> Finding:
    # Each plugin gets its own manager, so that a failure can be reported under its name.
    manager = pluggy.PluginManager("polyrail")
    manager.add_hookspecs(Hooks)
    try:
        manager.register(entry.load(), entry.name)
        devices: list[type[Device]] = manager.hook.polyrail_device()
        if not devices:
            return Finding(entry.name, False, f"{entry.value} has no polyrail_device hook")
        device = devices[0]
        if device.contract_version > CONTRACT_VERSION:
            versions = f"{device.contract_version}, and this Polyrail has {CONTRACT_VERSION}"
            return Finding(device.name, False, f"the plugin needs device contract {versions}")
        probe = device.probe()
    except Exception as error:
        return Finding(entry.name, False, f"the plugin failed ({first_line(error)})")
    found = probe.found if isinstance(probe, PartialProbe) else None
    return Finding(device.name, probe.available, probe.detail, device, found)


def _preference(finding: Finding) -> tuple[bool, int, str]:
    return not finding.available, -finding.device.priority if finding.device else 0, finding.name
