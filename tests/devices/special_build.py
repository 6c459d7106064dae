"""A pytest plugin: the module in the folder `SPECIAL_BUILD` becomes the only CPU build."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

PACKAGE = "polyrail.devices.cpu"

(library,) = Path(os.environ["SPECIAL_BUILD"]).glob("_portable*.so")
spec = spec_from_file_location(f"{PACKAGE}._portable", library)
sys.modules[spec.name] = module = module_from_spec(spec)
spec.loader.exec_module(module)
import_module(f"{PACKAGE}._builds").runnable_builds = lambda: ["portable"]
