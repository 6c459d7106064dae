"""The ctypes prototypes, beside the headers in the wheels that `ci/rows/nvrtc.sh` installs."""

import os
from pathlib import Path

import pytest

from polyrail.devices.kernels.gpu import nvrtc
from polyrail.devices.kernels.gpu.driver import CudaDriver
from tests.rows.gpu_compiled.prototypes import declared, in_header


@pytest.mark.parametrize(
    ("header", "prototypes"), [("cuda.h", CudaDriver.prototypes), ("nvrtc.h", nvrtc.PROTOTYPES)]
)
def test_the_prototypes_are_the_headers(header, prototypes, tmp_path):
    (path,) = Path(os.environ["NVIDIA_WHEELS"]).rglob(header)
    assert declared(prototypes) == in_header(prototypes, header, [f"-I{path.parent}"], tmp_path)
