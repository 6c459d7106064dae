"""Runs the stages of the hardware row, and writes a report that can be attached to a bug.

Each stage has its own process and time limit, so one that hangs or ruins the device's context costs
only itself. Every line reaches the report at once, so a run that is cut off loses nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
SKIPPED = 77
"""The exit status of a stage that does not apply to this machine."""


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]


class Report:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        path.write_text("")

    def add(self, line: str) -> None:
        with self._lock, self._path.open("a") as file:
            print(line, file=file)
            print(line, flush=True)


def plan() -> list[list[Stage]]:
    """The stages of one phase run together. Whatever measures speed has the card to itself."""

    def stage(name: str, seconds: float, module: str, *arguments: str) -> Stage:
        return Stage(name, seconds, [sys.executable, "-m", f"{__package__}.{module}", *arguments])

    dtypes = ("bfloat16", "float16", "float32")
    checks = [stage(f"check-{dtype}", 150, "check", dtype) for dtype in dtypes]
    sanitizers = [stage(tool, 45, "sanitize", tool) for tool in ("memcheck", "racecheck")]
    return [
        [
            stage("machine", 60, "machine"),
            *checks,
            stage("check-second-tier", 150, "check", "first", "--without-first-tier"),
            stage("features", 150, "features"),
            *(stage(f"exact-{model}", 150, "exact", model) for model in ("qwen", "llama")),
        ],
        [stage("speed-qwen", 70, "speed", "qwen")],
        [stage("speed-llama", 125, "speed", "llama")],
        [stage("speed-llama-int4", 100, "speed", "llama", "int4")],
        [stage("kernels", 50, "kernels")],
        [stage("command", 55, "command"), stage("collectives", 45, "collectives"), *sanitizers],
    ]


def run_stage(stage: Stage, environment: dict[str, str], report: Report) -> str:
    """Returns the verdict, which is "passed" or "skipped" unless the stage has failed."""
    start = time.monotonic()
    process = subprocess.Popen(
        stage.command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(stage.seconds, kill)
    timer.start()
    try:
        for line in process.stdout or ():
            report.add(f"[{stage.name} {time.monotonic() - start:.0f} s] {line.rstrip()}")
        status = process.wait()
    finally:
        timer.cancel()
        kill()
    if status == -signal.SIGKILL and time.monotonic() - start >= stage.seconds:
        return f"FAILED: it was stopped after {stage.seconds:g} s"
    return {0: "passed", SKIPPED: "skipped"}.get(status, f"FAILED with the exit status {status}")


def run_phases(phases: list[list[Stage]], environment: dict[str, str], report: Report) -> bool:
    verdicts = []
    for phase in filter(None, phases):
        with ThreadPoolExecutor(len(phase)) as threads:
            found = threads.map(lambda stage: run_stage(stage, environment, report), phase)
            for stage, verdict in zip(phase, found, strict=True):
                verdicts.append(f"{stage.name}: {verdict}")
                report.add(verdicts[-1])
    report.add("\n".join(["", "Summary", *verdicts]))
    return not any("FAILED" in verdict for verdict in verdicts)


def without_cuda_toolkit(environment: dict[str, str], scratch: Path) -> dict[str, str]:
    """Hides nvcc, so that the row covers what a plain `pip install` gets."""
    folders = []
    for index, folder in enumerate(environment.get("PATH", "").split(os.pathsep)):
        if shutil.which("nvcc", path=folder):  # it may lie beside programs that are needed
            (others := scratch / f"bin-{index}").mkdir()
            for program in Path(folder).absolute().iterdir():
                if program.name != "nvcc":
                    (others / program.name).symlink_to(program)
            folder = str(others)
        folders.append(folder)
    kept = {name: value for name, value in environment.items() if name not in TOOLKIT_VARIABLES}
    return kept | {"PATH": os.pathsep.join(folders)}


def main() -> int:
    names = [stage.name for phase in plan() for stage in phase]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for temporary files")
    parser.add_argument("--out", type=Path, default=Path("build/hardware"))
    parser.add_argument("--stages", nargs="+", choices=names, default=names, metavar="STAGE")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the row itself")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    environment = dict(os.environ) | {
        "DEVICE": given.device,
        "HARDWARE_OUT": str(given.out),
        "HARDWARE_TINY": "1" if given.tiny else "",
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(given.scratch),
    }
    if given.device == "nvidia":
        environment = without_cuda_toolkit(environment, given.scratch)
    phases = [
        [
            one._replace(seconds=one.seconds * given.patience)
            for one in phase
            if one.name in given.stages
        ]
        for phase in plan()
    ]
    passed = run_phases(phases, environment, Report(path := given.out / "report.txt"))
    print(f"The report is in {path}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
