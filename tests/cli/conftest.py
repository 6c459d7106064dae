import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from polyrail.cli.main import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    @property
    def refusal(self):
        """The one line that a failed command prints."""
        assert self.status != 0
        assert self.out == ""
        assert self.err.startswith("error: ")
        assert self.err.count("\n") == 1
        return self.err


@pytest.fixture
def polyrail(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn():
    """Starts the command as a process, which does not outlive the test."""
    processes = []
    # A test run in the background ignores SIGINT, and its children would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(*arguments, **streams):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        command = [sys.executable, "-m", "polyrail", *map(str, arguments)]
        buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        root = Path(__file__).parents[2]
        processes.append(subprocess.Popen(command, cwd=root, env=buffered, bufsize=0, **pipes))
        return processes[-1]

    yield start
    signal.signal(signal.SIGINT, handler)
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture
def submitted(monkeypatch):
    """The prompt and the parameters of every request that a command prepares."""
    from polyrail.core.engine.loop import EngineLoop

    seen, prepare = [], EngineLoop.prepare

    def spy(loop, prompt, params):
        seen.append((prompt, params))
        return prepare(loop, prompt, params)

    monkeypatch.setattr(EngineLoop, "prepare", spy)
    return seen
