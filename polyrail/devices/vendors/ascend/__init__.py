"""The plugin for Huawei's Ascend NPUs, on torch-npu."""

from polyrail.devices import Device, hookimpl
from polyrail.devices.vendors.ascend.device import Ascend


@hookimpl
def polyrail_device() -> type[Device]:
    return Ascend
