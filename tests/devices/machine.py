"""Stand-ins for each vendor's torch runtime and packages."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from polyrail import DeviceError
from polyrail.devices import accelerator, open_device

GRAPHS = {
    "cuda": "CUDAGraph",
    "xpu": "XPUGraph",
    "gcu": "GCUGraph",
    "mlu": "MLUGraph",
    "musa": "MUSAGraph",
}


class Machine:
    """Starts with a CPU build of torch. The methods named after plugins add a vendor's stack."""

    def __init__(self, patch, folder):
        self.patch, self.folder, self.modules = patch, folder, []
        patch.syspath_prepend(folder)
        self.torch_build("2.8.0+cpu")
        patch.setattr(torch.xpu, "_is_compiled", lambda: False)
        patch.delenv("PPU_SDK", raising=False)
        self.built_for()

    def torch_build(self, version, cuda=None, hip=None):
        self.patch.setattr(torch, "__version__", version)
        self.patch.setattr(torch.version, "cuda", cuda)
        self.patch.setattr(torch.version, "hip", hip)

    def built_for(self, *architectures):
        self.patch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))

    def module(self, name, source=""):
        (self.folder / f"{name}.py").write_text(source)
        self.patch.syspath_prepend(self.folder)  # refreshes the import system's listing
        self.modules.append(name)

    def distribution(self, name, version):
        (info := self.folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    def triton_backend(self, name):
        self.patch.setitem(sys.modules, name, ModuleType(name))

    def cards(self, torch_type, count, **card):
        def properties(index):
            assert index < count
            return SimpleNamespace(name="Test Card", total_memory=5000, **card)

        members = {
            "is_available": lambda: count > 0,
            "device_count": lambda: count,
            "current_device": lambda: 0,
            "get_device_properties": properties,
            "mem_get_info": lambda index: (3000, 5000),
            "memory_reserved": lambda index: 1000,
            "empty_cache": lambda: None,
            GRAPHS[torch_type]: object,
        }
        for name, member in members.items():
            self.patch.setattr(getattr(torch, torch_type), name, member, raising=False)

    def nvidia(self, count=2, major=9, minor=0):
        self.torch_build("2.8.0+cu128", cuda="12.8")
        self.cards("cuda", count, major=major, minor=minor, warp_size=32)

    def rocm(self, count=2, arch="gfx942", version="2.8.0+rocm6.4"):
        self.torch_build(version, hip="6.4.43482")
        warp_size = 64 if arch.startswith("gfx9") else 32
        self.cards("cuda", count, gcnArchName=f"{arch}:sramecc+:xnack-", warp_size=warp_size)

    def dcu(self, count=2, arch="gfx928"):
        self.rocm(count, arch, "2.9.0+das.opt1.dtk2604")

    def kunlun(self, count=2):
        self.nvidia(count)
        self.module("torch_xmlir", "__version__ = '1.0.0.1'")
        self.patch.setenv("XMLIR_FORCE_USE_XPU_GRAPH", "1")

    def metax(self, count=2):
        self.torch_build("2.10.0+metax3.8.0.7", cuda="11.6")
        self.cards("cuda", count, major=8, minor=0)

    def iluvatar(self, count=2):
        self.torch_build("2.10.0", cuda="10.2")
        self.distribution("torch", "2.10.0+corex.4.5.0")
        self.cards("cuda", count, major=7, minor=1)

    def xpu(self, count=2, bfloat16=True):
        self.torch_build("2.8.0+xpu")
        self.patch.setattr(torch.xpu, "_is_compiled", lambda: True)
        card = {"has_fp16": True, "has_bfloat16_conversions": bfloat16, "driver_version": "1.6.3"}
        self.cards("xpu", count, **card)

    def gcu(self, count=2):
        self.module("torch_gcu")
        self.distribution("torch_gcu", "2.8.0+3.5")
        self.new_device_type("gcu", count)

    def cambricon(self, count=2, bfloat16=True):
        self.module("torch_mlu", "__version__ = '1.25.0'")
        self.new_device_type("mlu", count)
        torch.mlu.is_bf16_supported = lambda: bfloat16

    def moore(self, count=2, major=2, minor=2):
        self.module("torch_musa", "__version__ = '2.7.1'")
        self.patch.setattr(torch.version, "musa", "4.3.0", raising=False)
        self.new_device_type("musa", count, major=major, minor=minor)

    def new_device_type(self, torch_type, count, **card):
        runtime = SimpleNamespace()
        self.patch.setattr(torch, torch_type, runtime, raising=False)
        self.cards(torch_type, count, **card)

        # Teaching the real torch a new device type cannot be undone.
        def device(kind, index):
            return SimpleNamespace(type=kind, index=index)

        stand_in = SimpleNamespace(device=device, **{torch_type: runtime})
        self.patch.setattr(accelerator, "torch", stand_in)


def refusal(name):
    with pytest.raises(DeviceError, match=f"'{name}' is not available") as error:
        open_device(name)
    assert "\n" not in str(error.value)
    assert "plugin failed" not in str(error.value)
    return str(error.value)
