"""The contract that a device plugin meets, and the discovery of the installed ones."""

from polyrail.devices.accelerator import TORCH_KERNELS, Accelerator
from polyrail.devices.contract import CONTRACT_VERSION, Claim, Device, Probe, Recorder, hookimpl
from polyrail.devices.discovery import Finding, open_device, survey

__all__ = [
    "CONTRACT_VERSION",
    "TORCH_KERNELS",
    "Accelerator",
    "Claim",
    "Device",
    "Finding",
    "Probe",
    "Recorder",
    "hookimpl",
    "open_device",
    "survey",
]
