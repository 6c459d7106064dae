"""The five workloads beside another version of Polyrail. Each version has a process of its own."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from workloads import WORKLOADS, Generate, generating, open_engine, print_row, ratio


def serve(model: str, quantization: str | None) -> None:
    with open_engine(model, dtype="bfloat16", quantization=quantization) as engine:
        generate = generating(engine)
        for line in sys.stdin:
            print(json.dumps(generate(*json.loads(line))), flush=True)


@contextmanager
def version(python: str, arguments: list[str]) -> Iterator[Generate]:
    pipe = subprocess.PIPE
    with subprocess.Popen([python, __file__, *arguments], stdin=pipe, stdout=pipe) as process:

        def generate(prompts: list[list[int]], tokens: int, beams: int) -> list[list[int]]:
            assert process.stdin and process.stdout  # noqa: PT018
            process.stdin.write(json.dumps([prompts, tokens, beams]).encode() + b"\n")
            process.stdin.flush()
            outputs: list[list[int]] = json.loads(process.stdout.readline())
            return outputs

        yield generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", metavar="PYTHON", help="an interpreter with the other version")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--serve", metavar="MODEL", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        serve(given.serve, given.quantization)
        return
    print_row(["Tokens/s", "This version", "Baseline", "Ratio (range)"], heading=True)
    for name in given.workloads:
        arguments = [*sys.argv[1:], "--serve", WORKLOADS[name].model]
        with ExitStack() as processes:
            pythons = {"this": sys.executable, "baseline": given.baseline}
            versions = {
                label: processes.enter_context(version(python, arguments))
                for label, python in pythons.items()
            }
            ours, theirs = WORKLOADS[name].contest(versions, given.rounds).values()
        print_row([name, f"{median(ours):.1f}", f"{median(theirs):.1f}", ratio(ours, theirs)])


if __name__ == "__main__":
    main()
