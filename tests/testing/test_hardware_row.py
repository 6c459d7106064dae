"""The runner of the hardware row. Its stages need a card."""

import os
import shutil
import sys

from ci.hardware.__main__ import SKIPPED, Report, Stage, plan, run_phases, without_cuda_toolkit


def test_a_stage_that_hangs_or_crashes_costs_only_itself(tmp_path):
    def stage(name, seconds, script):
        return Stage(name, seconds, ["sh", "-c", script])

    phases = [
        [stage("hangs", 1, "echo so far; sleep 600"), stage("crashes", 60, "kill -SEGV $$")],
        [stage("reads", 60, f"grep -c 'so far' {tmp_path}/report")],
        [stage("absent", 60, f"exit {SKIPPED}")],
    ]
    assert not run_phases(phases, dict(os.environ), Report(tmp_path / "report"))
    assert (tmp_path / "report").read_text().split("Summary\n")[1].splitlines() == [
        "hangs: FAILED: it was stopped after 1 s",
        "crashes: FAILED with the exit status -11",
        "reads: passed",
        "absent: skipped",
    ]


def test_the_time_limits_add_up_to_ten_minutes():
    assert sum(max(stage.seconds for stage in phase) for phase in plan()) <= 600


def test_only_nvcc_is_hidden(tmp_path):
    (toolkit := tmp_path / "bin").mkdir()
    for name in ("nvcc", "compute-sanitizer"):
        (toolkit / name).symlink_to(sys.executable)
    environment = without_cuda_toolkit({"PATH": str(toolkit), "CUDA_HOME": "/cuda"}, tmp_path)
    assert list(environment) == ["PATH"]
    assert not shutil.which("nvcc", path=environment["PATH"])
    assert shutil.which("compute-sanitizer", path=environment["PATH"])
