"""Where the record of the release is, and how a test installs a plugin."""

import os
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "10f9f19"
STORED = RELEASE / "stored"


@contextmanager
def installed(package, site):
    """Installs the one-module package in the folder `package`, for this process and its workers.

    Writing the metadata into `site` takes no time, where pip takes seconds.
    """
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    [(group, entries)] = project["entry-points"].items()
    [(name, module)] = entries.items()
    (record := site / f"{module}-1.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    with pytest.MonkeyPatch.context() as patch:
        for folder in (site, package):
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        try:
            yield
        finally:
            sys.modules.pop(module, None)


def assert_has_keys(record, keys):
    """`keys` are separated by spaces. A later release may add others."""
    assert set(keys.split()) - set(record) == set()
