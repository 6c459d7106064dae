"""Loads the schemas and meta kernels of the real torch-npu wheel, which cannot be imported here."""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import yaml

VERSION = os.environ.get("TORCH_NPU_VERSION", "2.14.0")
FOLDER = Path(__file__).parents[3] / f"build/packages/torch-npu-{VERSION}"
PACKAGE = FOLDER / "torch_npu"

NEEDED_BY_META_KERNELS = [
    "torch_npu",
    "torch_npu.utils",
    "torch_npu.utils._error_code",
    "torch_npu.npu",
    "torch_npu.npu.utils",
    "torch_npu.npu._backends",
]


def load_ops():
    """Defines `torch.ops.npu`, which lasts as long as what this returns."""
    assert PACKAGE.is_dir(), "`ci/run ascend` fetches the wheel."
    library = torch.library.Library("npu", "DEF")
    functions = (PACKAGE / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    for function in yaml.safe_load(functions)["custom"]:
        if "Dimname" not in function["func"]:  # older releases have it, and torch no longer does
            library.define(function["func"])
    sys.modules.update({name: mock.MagicMock() for name in NEEDED_BY_META_KERNELS})
    meta_kernels = runpy.run_path(str(PACKAGE / "op_plugin/meta/_meta_registrations.py"))
    for name in NEEDED_BY_META_KERNELS:
        del sys.modules[name]
    return library, meta_kernels


def stand_in(runtime):
    """What `import torch_npu` gives, as far as the plugin looks."""
    module = module_from_spec(ModuleSpec("torch_npu", None))
    module.__version__, module.npu = VERSION, runtime
    versions = {"CANN": "9.1.0", "DRIVER": "25.5.0"}
    module.utils = SimpleNamespace(get_cann_version=versions.__getitem__)
    return module
