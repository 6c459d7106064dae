"""Two threads against one, on two cores of which another process keeps one busy."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from workloads import SMOL, WORKLOADS, generating, open_engine, print_row, ratio

ON_SMOL = [name for name, workload in WORKLOADS.items() if workload.model == SMOL]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["decode", "prefill"], choices=ON_SMOL)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with ExitStack() as held:
        engines = {
            name: generating(
                held.enter_context(
                    open_engine(
                        SMOL, device="cpu", quantization=given.quantization, threads=threads
                    )
                )
            )
            for name, threads in (("One thread", 1), ("Two threads", 2))
        }
        busy = held.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        held.callback(busy.kill)
        print_row(["Tokens/s", *engines, "Ratio (range)"], heading=True)
        for name in given.workloads:
            one, two = WORKLOADS[name].contest(engines, given.rounds).values()
            print_row([name, f"{median(one):.1f}", f"{median(two):.1f}", ratio(two, one)])


if __name__ == "__main__":
    main()
