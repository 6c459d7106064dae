"""The CPU plugin."""

from polyrail.devices import Device, hookimpl
from polyrail.devices.cpu.device import Cpu


@hookimpl
def polyrail_device() -> type[Device]:
    return Cpu
