"""Polyrail beside llama.cpp, OpenVINO, ONNX Runtime and CTranslate2, in turn, on the same threads.

Run it on an idle machine. The first run installs the peers and converts the models for them.
A run replaces the cells that it measures in results.json, and keeps the others. It ends by
measuring the KL divergence of the quantised models that the table shows.
"""

import argparse
import os
import platform
import re
import sys
from pathlib import Path

import psutil
from peers.contest import Contest
from peers.home import BenchError, Home
from peers.quality import measure_quality
from peers.report import draw_chart, table
from peers.results import LEAST_ROUNDS, Results
from peers.suites import NAMES, SUITES
from quantized_quality import WINDOWS

from polyrail.devices.cpu.host import usable_cpus
from polyrail.devices.cpu.native import chosen_build

BUILD = Path(__file__).parents[1] / "build"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    workloads = list(dict.fromkeys(name for suite in SUITES.values() for name in suite.workloads))
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    add("--bits", nargs="+", type=int, choices=(16, 8, 4), default=(16, 8, 4))
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--engines", nargs="+", choices=NAMES, default=list(NAMES))
    add("--rounds", type=int, default=5, help="in a cell, time allowing; 0 times nothing")
    after = (
        f"after these, only Polyrail and its best peer go on, until they have {LEAST_ROUNDS} rounds"
    )
    add("--cell-seconds", type=float, default=60, help=after)
    add("--kl-windows", type=int, default=WINDOWS, help="of 512 tokens; 0 measures no KL")
    add("--threads", type=int, default=min(usable_cpus(), psutil.cpu_count(logical=False) or 1))
    home = os.environ.get("POLYRAIL_PEERS", BUILD / "peers")
    add("--peers", type=Path, default=home, help="their folder; $POLYRAIL_PEERS, or build/peers")
    add("--out", type=Path, default=BUILD / "bench", help="for results.json, table.md, chart.svg")
    add("--report", action="store_true", help="only write the table and the chart again")
    return parser.parse_args()


def contests(given: argparse.Namespace) -> list[Contest]:
    every = [
        Contest(
            name,
            bits,
            [workload for workload in SUITES[name].workloads if workload in given.workloads],
            [engine for engine in SUITES[name].engines_at(bits) if engine in given.engines],
        )
        for name in given.suites
        for bits in SUITES[name].bits
        if bits in given.bits
    ]
    if chosen := [contest for contest in every if contest.workloads and contest.engines]:
        return chosen
    raise BenchError("No suite has those bits, workloads and engines.")


def describe_machine(threads: int) -> str:
    facts = Path("/proc/cpuinfo")
    named = facts.exists() and re.search(r"model name\s*: (.+)", facts.read_text())
    processor = named[1] if named else platform.machine()
    return f"{processor}, {threads} thread{'s' * (threads > 1)}, {chosen_build() or 'no'} kernels"


def measure(given: argparse.Namespace, saved: Path) -> None:
    home, threads = Home(given.peers), given.threads
    if not 1 <= threads <= usable_cpus():
        raise BenchError(f"--threads must be from 1 to {usable_cpus()} here.")
    if min(given.rounds, given.kl_windows) < 0:
        raise BenchError("--rounds and --kl-windows cannot be negative.")
    machine = describe_machine(threads)
    results = Results.read(saved) if saved.exists() else Results(machine)
    if results.machine != machine:
        raise BenchError(f"{saved} was measured on {results.machine}. Give another --out.")
    prepared = [(contest, contest.jobs(home, threads)) for contest in contests(given)]
    if hasattr(os, "sched_setaffinity"):  # Every engine inherits these cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])

    def probe() -> None:
        results.peaks.append(home.probe(threads))

    for contest, jobs in prepared if given.rounds else ():
        for cell in contest.run(home, jobs, given.rounds, given.cell_seconds, probe):
            results.add(cell)
            results.write(saved)
    chosen = {(SUITES[contest.suite].model, contest.bits) for contest, _ in prepared}
    for variant in results.unscored(given.kl_windows) if given.kl_windows else ():
        if (variant.model, variant.bits) in chosen:
            results.add_quality(measure_quality(home, variant, given.kl_windows, threads))
            results.write(saved)


def main() -> None:
    given = arguments()
    given.out.mkdir(parents=True, exist_ok=True)
    saved = given.out / "results.json"
    if not given.report:
        measure(given, saved)
    if saved.exists():
        results = Results.read(saved)
        (given.out / "table.md").write_text(table(results))
        draw_chart(results, given.out / "chart.svg")
        print(table(results), end="")
    elif given.report:
        raise BenchError(f"There is no {saved} to report on. Run without --report first.")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
