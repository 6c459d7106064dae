import os

import pytest

from polyrail.devices.store import CACHE_VARIABLE


@pytest.fixture
def offhost_environment(tmp_path):
    """For a process that is to find the off-host device as a plugin, with an empty cache."""
    (info := tmp_path / "offhost-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: offhost\nVersion: 1\n")
    entry = "[polyrail.devices]\noffhost = tests.rows.parallel.offhost_plugin\n"
    (info / "entry_points.txt").write_text(entry)
    return os.environ | {"PYTHONPATH": str(tmp_path), CACHE_VARIABLE: str(tmp_path / "cache")}
