"""The plugin for Intel GPUs."""

from polyrail.devices import Device, hookimpl
from polyrail.devices.vendors.xpu.device import Xpu


@hookimpl
def polyrail_device() -> type[Device]:
    return Xpu
