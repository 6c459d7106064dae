import json

import pytest
import torch

from polyrail.devices.cpu import kernels
from polyrail.devices.cpu.device import Cpu
from polyrail.testing import plan

CHECK = ("devices", "--check", "cpu", "--threads", 1)


@pytest.fixture(autouse=True)
def few_checks(monkeypatch):
    wanted = {("norm", "rms-5x64"), ("norm", "layer-5x64"), ("embed", "weights"), ("gpt2", "forks")}
    kinds = plan.KINDS

    def few(trial):
        return [one for kind in kinds for one in kind(trial) if (one.subject, one.label) in wanted]

    monkeypatch.setattr(plan, "KINDS", [few])


def rows(run):
    return {line.split()[0]: line.split()[2:] for line in run.out.splitlines() if line.strip()}


def test_every_dtype_gets_a_table(polyrail):
    run = polyrail(*CHECK)
    assert (run.status, run.err) == (0, "")
    assert all(f"In {dtype}" in run.out for dtype in ("bfloat16", "float16", "float32"))
    passed, error, allowed, microseconds, verdict = rows(run)["norm"]
    assert (passed, verdict) == ("2/2", "ok")
    assert float(error) <= float(allowed)
    assert int(microseconds) > 0
    assert run.out.endswith("cpu passed all 12 checks.\n")


def test_the_clock_waits_for_the_device(polyrail, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("polyrail.testing.ops.perf_counter", lambda: now[0])
    monkeypatch.setattr(Cpu, "synchronize", lambda self: now.append(now.pop() + 2))
    [report] = polyrail(*CHECK, "--dtype", "fp16", "--json").records
    assert report["passed"]
    assert report.keys() >= {"device", "description", "capture", "passed", "checks"}
    keys = {"subject", "label", "dtype", "provider", "error", "tolerance", "seconds", "fault"}
    assert all(one.keys() >= keys | {"passed"} for one in report["checks"])
    assert [(one["dtype"], one["seconds"]) for one in report["checks"]] == [
        *[("float16", 2)] * 3,
        ("float16", None),
    ]


def test_a_planted_kernel_bug_fails_the_command(polyrail, monkeypatch):
    norm = kernels.Norm.__call__

    def forgets_the_bias(op, x, residual, weight, bias):
        return norm(op, x, residual, weight, None)

    monkeypatch.setattr(kernels.Norm, "__call__", forgets_the_bias)
    run = polyrail(*CHECK, "--dtype", "float32")
    assert (run.status, run.err) == (1, "error: cpu failed 2 of 4 checks.\n")
    assert [rows(run)[name][-1] for name in ("embed", "norm")] == ["ok", "FAILED"]
    assert "FAILED norm-layer-5x64 in float32" in run.out


def test_a_kernel_that_raises_is_a_failed_line(polyrail, monkeypatch):
    def fault(*_):
        raise RuntimeError("illegal address\nCompile with more checks.")

    monkeypatch.setattr(kernels.Embed, "__call__", fault)
    run = polyrail(*CHECK, "--dtype", "float32", "--json")
    report = json.loads(run.out, parse_constant=pytest.fail)
    assert (run.status, report["passed"]) == (1, False)
    embed, *norms, model = report["checks"]
    assert embed["fault"] == model["fault"] == "raised RuntimeError: illegal address"
    assert embed["provider"] == norms[0]["provider"]
    assert all(norm["passed"] for norm in norms)


def test_it_says_when_replay_was_not_checked(polyrail):
    run = polyrail(*CHECK, "--dtype", "float32", "--ops", "reference")
    assert run.status == 0
    assert "replay was not checked" in run.out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["cpuu"], "Unknown device"),
        (["cpu", "--dtype", "float16"], "cannot run float16"),
        (["cpu", "--model", "any"], "Omit --model"),
        (["cpu", "--device", "nvidia"], "Omit --device"),
    ],
)
def test_what_cannot_be_checked_is_refused(polyrail, monkeypatch, arguments, reason):
    monkeypatch.setattr(Cpu, "dtypes", (torch.float32,))
    assert reason in polyrail("devices", "--check", *arguments).refusal
