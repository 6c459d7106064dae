"""What the engine costs beside its CPU kernels. Run it on an idle machine."""

import argparse
import atexit
import gc
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from statistics import median
from typing import Any

from workloads import PLAIN_IDS, SMOL, generating, open_engine, print_row

from polyrail import Engine
from polyrail.devices.cpu.native import chosen_build
from polyrail.text.stream import TextStream

FIRST_TOKEN = f"""
import sys, time, torch
torch.ones(int(sys.argv[1]), dtype=torch.uint8)
start = time.perf_counter()
from polyrail import Engine, SamplingParams
engine = Engine({SMOL!r})
engine.chat([{{"role": "user", "content": "Why is the sky blue?"}}], SamplingParams(max_tokens=1))
print(time.perf_counter() - start)
"""


class KernelClock:
    """Adds up the time that engines made after it spend in their kernels."""

    def __init__(self) -> None:
        self.seconds = 0.0
        team = import_module(f"polyrail.devices.cpu._{chosen_build()}").Team
        run = team.run

        def timed(team: Any, call: Any) -> None:
            start = time.perf_counter()
            run(team, call)
            self.seconds += time.perf_counter() - start

        team.run = timed
        atexit.register(setattr, team, "run", run)

    def split(self, work: Callable[[], object]) -> tuple[float, float]:
        """The seconds that it takes outside the kernels, and in all."""
        gc.collect()  # or a full pass, which takes 0.1 s, would fall in some round
        self.seconds, start = 0, time.perf_counter()
        work()
        total = time.perf_counter() - start
        return total - self.seconds, total


def prompts(count: int) -> list[list[int]]:
    return [random.choices(PLAIN_IDS, k=8) for _ in range(count)]


def decoding(clock: KernelClock, rounds: int) -> None:
    with open_engine(SMOL, quantization="int4") as engine:
        generate = generating(engine)

        def share() -> float:
            # A request of one token stands for the intake and the prompt.
            first = clock.split(lambda: generate(prompts(1), 1, 1))
            whole = clock.split(lambda: generate(prompts(1), 65, 1))
            return 100 * (whole[0] - first[0]) / (whole[1] - first[1])

        report("Share of an int4 decoding step outside the kernels, %", share, rounds)


def queueing(clock: KernelClock, rounds: int) -> None:
    with open_engine(SMOL, quantization="int4", max_batch_size=20) as engine:
        generate = generating(engine)

        def cost(requests: int) -> float:
            queue = [prompt[:1] for prompt in prompts(requests)]
            return clock.split(lambda: generate(queue, 4, 1))[0] / requests

        label = "Cost of a token outside the kernels, with 1,000 requests queued over 100"
        report(label, lambda: cost(1000) / cost(100), min(rounds, 3))


def spelling(_: KernelClock, rounds: int) -> None:
    with Engine(SMOL) as engine:
        tokenizer = engine.tokenizer
    assert tokenizer is not None

    def cost(tokens: int) -> float:
        ids = random.choices(PLAIN_IDS, k=tokens)
        stream, start = (
            TextStream(tokenizer, [], [" the very end", "\n\nUser:"]),
            time.perf_counter(),
        )
        for token in ids:
            stream.push(token)
        assert not stream.stopped
        return (time.perf_counter() - start) / tokens

    label = "Cost of a token's text and stop checks, in an output of 100,000 over one of 1,000"
    report(label, lambda: cost(100_000) / cost(1000), rounds)

    def microseconds(ids: list[int], stop: list[str]) -> float:
        start = time.perf_counter()
        stream = TextStream(tokenizer, [], stop)
        for token in ids:
            stream.push(token)
        assert not stream.stopped
        return 1e6 * (time.perf_counter() - start) / len(ids)

    def partly_matched() -> float:
        # The strings are new in each round, so building their automaton is part of the cost.
        outputs = [random.choices(PLAIN_IDS, k=1000) for _ in range(32)]
        stop = [tokenizer.decode(ids)[:999] + "\U0010ffff" for ids in outputs]
        return microseconds(outputs[0][:100] * 10, stop)

    ids = random.choices(PLAIN_IDS, k=1000)
    report("A token's text without stop strings, µs", lambda: microseconds(ids, []), rounds)
    label = "The same with 32 stop strings of 1,000 characters, one partly matched, µs"
    report(label, partly_matched, rounds)


def starting(_: KernelClock, rounds: int) -> None:
    # An installed package has its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def seconds(touched: int) -> float:
        command = [sys.executable, "-c", FIRST_TOKEN, str(touched)]
        return float(subprocess.check_output(command, env=environment))

    report("A warm start to its first token, after `import torch`, s", lambda: seconds(0), rounds)
    # A virtual machine may hand idle memory back to its host, and get it again only slowly.
    report("The same, just after 2 GB were used and freed", lambda: seconds(2 << 30), rounds)


def report(label: str, measure: Callable[[], float], rounds: int) -> None:
    figures = [measure() for _ in range(1 + rounds)][1:]  # the first warms up
    print_row([label, f"{median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"])


def main() -> None:
    parts = {part.__name__: part for part in (decoding, queueing, spelling, starting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    clock = KernelClock()
    print_row(["SmolLM2-360M-Instruct", "Median (range)"], heading=True)
    for name in given.parts:
        parts[name](clock, given.rounds)


if __name__ == "__main__":
    main()
