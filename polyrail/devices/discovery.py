"""Finds the installed plugins. A broken one is reported, and never stops the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from polyrail.devices.contract import CONTRACT_VERSION, Claim, Device, Hooks
from polyrail.errors import DeviceError, OptionError, first_line

GROUP = "polyrail.devices"


@dataclass(frozen=True)
class Finding:
    name: str
    available: bool
    detail: str
    device: type[Device] | None = None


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
    by_name = {finding.name: finding for finding in findings} | {"auto": findings[0]}
    if not isinstance(name, str) or name not in by_name:
        raise DeviceError(f"Unknown device {name!r}. Choose from: {', '.join(sorted(by_name))}.")
    finding = by_name[name]
    if finding.device is None or not finding.available:
        raise DeviceError(
            f"The device {finding.name!r} is not available: {finding.detail}. "
            "`polyrail devices` lists the others."
        )
    return finding.device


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
    return Finding(device.name, probe.available, probe.detail, device)


def _preference(finding: Finding) -> tuple[bool, int, str]:
    return not finding.available, -finding.device.priority if finding.device else 0, finding.name
