"""Describes the card, its driver and the software."""

import platform

from ci.hardware.shared import DEVICE
from polyrail.devices import open_device

device = open_device(DEVICE)
for name, value in device.identity().items():
    print(f"{name}: {value}")
print(f"Python {platform.python_version()} on {platform.platform()}")
print(f"{device.free_memory() / 1e9:.1f} GB free; graphs: {device.recorder is not None}")
