"""The example plugin, installed by pip and used as its author would use it."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from polyrail import Engine, SamplingParams, devices

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def python(*arguments, cwd, **variables):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    work = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, work / "source")  # a build writes beside its source
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    python("pip", "install", *offline, "--target", work / "site", source, cwd=work)
    return work / "site"


def test_it_is_short_and_imports_only_what_is_public():
    source = (EXAMPLE / "polyrail_acme.py").read_text()
    assert len(source.splitlines()) < 150
    imported = {
        ".".join(filter(None, [getattr(node, "module", None), alias.name]))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    public = {"polyrail.ops", *(f"polyrail.devices.{name}" for name in devices.__all__)}
    assert {name for name in imported if name.startswith("polyrail")} <= public


def test_the_command_generates_the_cpus_text_on_it(site, tiny, tmp_path):
    prompt = "A prompt that fills more than one block of the cache"
    run = python(
        *("polyrail", "generate", "--model", tiny, "--device", "acme", "--prompt", prompt),
        *("--raw", "--json", "--max-tokens", 20, "--n", 2, "--temperature", 1, "--seed", 0),
        cwd=tmp_path,
        PYTHONPATH=str(site),
    )
    with Engine(tiny, device="cpu") as cpu:
        [expected] = cpu.generate(prompt, SamplingParams(max_tokens=20, n=2, temperature=1, seed=0))
    texts = [output["text"] for output in json.loads(run.stdout)["outputs"]]
    assert all(texts)
    assert texts == [output.text for output in expected.outputs]
    fallen_back = set(re.findall(r"(\w+) falls back", run.stderr))
    assert "linear" in fallen_back
    assert not {"attention", "norm"} & fallen_back


def test_auto_passes_it_over(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    available = [finding.name for finding in devices.survey() if finding.available]
    del sys.modules["polyrail_acme"]
    assert available[-2:] == ["cpu", "acme"]


def test_it_passes_the_authors_suite(site, tmp_path):
    shutil.copy(EXAMPLE / "test_acme.py", tmp_path)
    chosen = ("-k", "float32 or llama")  # the other dtype would double the time
    run = python("pytest", "-v", *chosen, cwd=tmp_path, PYTHONPATH=str(site), OMP_NUM_THREADS="1")
    assert "[attention-copied-blocks-float32] PASSED" in run.stdout
    assert "[llama-forks-bfloat16] PASSED" in run.stdout
