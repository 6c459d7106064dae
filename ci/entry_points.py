"""Declares the source tree's plugins in a folder, for a machine where nothing can be installed."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
info = Path(sys.argv[1], f"polyrail-{project['version']}.dist-info")
info.mkdir()
(info / "METADATA").write_text(f"Name: polyrail\nVersion: {project['version']}\n")
with (info / "entry_points.txt").open("w") as file:
    for group, entries in project["entry-points"].items():
        print(
            f"[{group}]", *(f"{name} = {to}" for name, to in entries.items()), sep="\n", file=file
        )
