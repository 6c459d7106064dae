"""Finds the first missing layer of the stack: torch-npu, CANN, the driver or the card."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from polyrail.devices import Probe
from polyrail.errors import first_line

DRIVER_NODE = Path("/dev/davinci_manager")

NO_CANN = "CANN is not loaded: install Huawei's CANN toolkit and kernels, and source set_env.sh"
NO_DRIVER = "no Ascend driver: install it, and give a container the /dev/davinci* devices"
NO_CARD = "no Ascend card is visible: check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
CURE_BY_LIBRARY = {"libascend_hal": NO_DRIVER, "libascendcl": NO_CANN, "libhccl": NO_CANN}


def probe() -> Probe:
    release = ".".join(torch.__version__.split(".")[:2])
    install = f"install CANN, then `pip install 'torch-npu=={release}.*'`"
    if find_spec("torch_npu") is None:
        return Probe(False, f"torch-npu is not installed: {install}")
    try:
        torch_npu = import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        cures = (cure for library, cure in CURE_BY_LIBRARY.items() if library in str(error))
        unknown = f"torch-npu does not load ({first_line(error)}): {install}"
        return Probe(False, next(cures, unknown))
    if count := torch_npu.npu.device_count():
        return Probe(True, f"{count} x Ascend NPU, torch-npu {torch_npu.__version__}")
    return Probe(False, NO_CARD if DRIVER_NODE.exists() else NO_DRIVER)
