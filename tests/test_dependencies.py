"""pyproject.toml declares the packages that Polyrail imports, and no others."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Each vendor ships its own Triton with its torch, and a declared one could replace it.
PROVIDED_BY_VENDORS = {"triton"}
# transformers needs protobuf to convert a SentencePiece model, but does not require it.
NEEDED_INDIRECTLY = {"protobuf"}


def distribution_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


REQUIRED = set(map(distribution_name, PROJECT["dependencies"]))
EXTRAS = {
    extra: set(map(distribution_name, requirements))
    for extra, requirements in PROJECT["optional-dependencies"].items()
}
FOR_USERS = REQUIRED.union(*(names for extra, names in EXTRAS.items() if extra != "dev"))


def imported_distributions():
    modules = set()
    for path in (ROOT / "polyrail").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {"polyrail", *sys.stdlib_module_names, *PROVIDED_BY_VENDORS}
    installed = packages_distributions()
    return {distribution_name(installed.get(module, [module])[0]) for module in modules}


def test_the_declared_packages_are_the_imported_ones():
    assert imported_distributions() | NEEDED_INDIRECTLY == FOR_USERS


def test_every_declared_package_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {distribution_name(line) for line in lines if not line.startswith("#")}
    assert (FOR_USERS | EXTRAS["dev"]) - pinned == {"polyrail"}
