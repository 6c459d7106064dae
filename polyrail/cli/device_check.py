"""`polyrail devices --check`."""

import math
from collections import defaultdict
from dataclasses import asdict
from statistics import fmean

from polyrail import EngineOptions
from polyrail.cli.terminal import progress, show, show_json, show_table
from polyrail.errors import DeviceError
from polyrail.testing import Result, all_checks, open_trials
from polyrail.testing.tiny import SIZES

HEADERS = ("check", "served by", "passed", "worst error", "allowed", "µs a call", "verdict")


def run_checks(options: EngineOptions, json: bool) -> None:
    results = []
    with open_trials(options, timed=True) as trials:
        device, captures = trials[0].device, trials[0].captures
        plan = [(check, trial) for trial in trials for check in all_checks(trial)]
        with progress("Checking", len(plan)) as advance:
            for check, trial in plan:
                results.append(check.run(trial))
                advance()

    failures = [result for result in results if not result.passed]
    if json:
        facts = {"device": device.name, "description": device.description, "capture": captures}
        show_json(facts | {"passed": not failures, "checks": list(map(_record, results))})
    else:
        show(f"{device.name}: {device.description}")
        for dtype in dict.fromkeys(result.dtype for result in results):
            rows = _rows([result for result in results if result.dtype == dtype])
            show_table(f"\nIn {dtype}", HEADERS, rows)
        show("")
        for failure in failures:
            show(f"FAILED {failure}")
        if not captures:
            show("Steps are not captured here, so replay was not checked.")
        if not failures:
            show(f"{device.name} passed all {len(results)} checks.")
    if failures:
        raise DeviceError(f"{device.name} failed {len(failures)} of {len(results)} checks.")


def _record(result: Result) -> dict[str, object]:
    error = result.error if math.isfinite(result.error) else None  # JSON has no infinity
    return asdict(result) | {"error": error, "passed": result.passed}


def _rows(results: list[Result]) -> list[tuple[str, ...]]:
    """Builds a table row for each implementation of an op, and for each check of a model."""
    groups = defaultdict(list)
    for result in results:
        name = f"{result.subject}-{result.label}" if result.subject in SIZES else result.subject
        groups[name, result.provider].append(result)
    return [(*heading, *_summary(group)) for heading, group in groups.items()]


def _summary(results: list[Result]) -> tuple[str, ...]:
    passed = sum(result.passed for result in results)
    times = [result.seconds for result in results if result.seconds is not None]
    return (
        f"{passed}/{len(results)}",
        f"{max(result.error for result in results):.1e}",
        f"{max(result.tolerance for result in results):.1e}",
        f"{fmean(times) * 1e6:.0f}" if times else "",
        "ok" if passed == len(results) else "FAILED",
    )
