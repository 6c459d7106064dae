"""The contract that a device plugin meets, and the discovery of the installed ones."""

from polyrail.devices.contract import CONTRACT_VERSION, Claim, Device, Probe, Recorder, hookimpl
from polyrail.devices.discovery import Finding, open_device, survey

__all__ = [
    "CONTRACT_VERSION",
    "Claim",
    "Device",
    "Finding",
    "Probe",
    "Recorder",
    "hookimpl",
    "open_device",
    "survey",
]
