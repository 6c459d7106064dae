"""The host's time in a decoding step of 256 sequences of 1,000 tokens, with every launch stubbed.

It also gives the share of the time that a simulated device is busy, if a step takes it 10 ms.
It uses only the device contract, so `--baseline` can run it on another version of Polyrail.
"""

import argparse
import gc
import json
import logging
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from workloads import print_row, ratio

from polyrail import Engine, SamplingParams, ops
from polyrail.devices import Device, Finding, Probe, discovery

SEQUENCES, CONTEXT, STEPS, STEP_SECONDS = 256, 1000, 64, 0.01
VOCABULARY, WIDTH = 32_000, 16
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
CASES: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "Greedy, with a repetition penalty": {"repetition_penalty": 1.1},
    "Top-k and top-p": SAMPLED,
    "Top-k and top-p, with a repetition penalty": SAMPLED | {"repetition_penalty": 1.1},
}
COMMON_IDS = random.Random(0).sample(range(VOCABULARY), 400)
LOGITS = torch.zeros(1, 1)
TOKENS = cycle([torch.tensor(random.choices(COMMON_IDS, k=SEQUENCES)).int() for _ in range(97)])


class Linear(ops.Linear):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.out_features != VOCABULARY:
            return super().__call__(x, weight, bias)
        return LOGITS.expand(x.shape[0], VOCABULARY)


class Attention(ops.Attention):
    def step(self, q: Tensor, *_: Any) -> Tensor:
        return q


class EditLogits(ops.EditLogits):
    def __call__(self, logits: Tensor, places: Tensor, edits: Tensor) -> Tensor:
        return logits


class Sample(ops.Sample):
    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        if not hasattr(Device, "download"):  # such a version reads the tokens at once
            self.device.wait_until(self.device.busy_until)
        return next(TOKENS)[: logits.shape[0]]


KERNELS: list[type[ops.Op]] = [Linear, Attention, EditLogits, Sample]
if hasattr(ops, "ApplyPenalties"):

    class ApplyPenalties(ops.ApplyPenalties):
        def copy_counts(self, counts: Tensor, copies: Tensor) -> None: ...

        def add_counts(self, counts: Tensor, additions: Tensor) -> None: ...

        def __call__(self, logits: Tensor, counts: Tensor, settings: Tensor) -> Tensor:
            return logits

    KERNELS.append(ApplyPenalties)
if hasattr(ops, "Argmax"):

    class Argmax(ops.Argmax):
        def __call__(self, logits: Tensor) -> Tensor:
            return next(TOKENS)[: logits.shape[0]]

    KERNELS.append(Argmax)


class Stubbed(Device):
    """It is its own recorder. Replaying a graph only adds `step_seconds` of work to its queue."""

    name = description = "stubbed"
    contract_version = 1
    torch_device = torch.device("cpu")
    dtypes = (torch.float32,)
    has_queue = records_torch_calls = True
    granularity, ragged = 16, False

    def __init__(self, step_seconds: float) -> None:
        self.recorder = self
        self.step_seconds, self.busy_until = step_seconds, 0.0
        self.replayed_at: list[tuple[float, float]] = []
        """For each replay: the thread's CPU time, and when the device finishes the step."""

    @classmethod
    def probe(cls) -> Probe:
        return Probe(True, "")

    def free_memory(self) -> int:
        return 2**30

    def kernels(self) -> Sequence[type[ops.Op]]:
        return KERNELS

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
        values, ready_at = super().download(tensors), self.busy_until

        def wait() -> list[Any]:
            self.wait_until(ready_at)
            return values()

        return wait

    def wait_until(self, when: float) -> None:
        if (seconds := when - time.perf_counter()) > 0:
            time.sleep(seconds)

    def accepts(self, op: ops.Op) -> bool:
        return True

    def begin(self) -> None: ...

    def end(self) -> Callable[[], None]:
        return self._replay

    def _replay(self) -> None:
        self.busy_until = max(self.busy_until, time.perf_counter()) + self.step_seconds
        self.replayed_at.append((time.thread_time(), self.busy_until))


@contextmanager
def stubbed_engine(device: Stubbed) -> Iterator[tuple[Engine, list[list[int]]]]:
    """Yields an engine on the device, and prompts for it."""
    opener: Any = mock.Mock(return_value=device, cards=lambda: None)
    found = [Finding(device.name, True, "", opener)]
    with TemporaryDirectory() as folder, mock.patch.object(discovery, "survey", return_value=found):
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        with Engine(folder, random_weights=True, max_batch_tokens=SEQUENCES * CONTEXT) as engine:
            # The lengths differ, so that the sequences do not all enter a new block at once.
            prompts = [random.choices(COMMON_IDS, k=CONTEXT - n % 16) for n in range(SEQUENCES)]
            gc.collect()  # or a full pass, which takes 0.1 s, would fall in some measurement
            yield engine, prompts


def measure(fields: dict[str, Any], step_seconds: float) -> tuple[float, float]:
    """The mean CPU time of a step, and the mean time between the ends of two on the device."""
    with stubbed_engine(device := Stubbed(step_seconds)) as (engine, prompts):
        engine.generate(prompts, SamplingParams(max_tokens=STEPS + 8, **fields))
    first, last = device.replayed_at[-STEPS - 3], device.replayed_at[-3]
    return (last[0] - first[0]) / STEPS, (last[1] - first[1]) / STEPS


def penalty_cost(fields: dict[str, Any]) -> tuple[float, float]:
    """The CPU time of the same steps with a repetition penalty, and without one.

    A shared host's speed changes from second to second by more than this difference. So two
    engines take turns, a few steps at a time.
    """
    with ExitStack() as stack:
        runs = []
        for penalty in (1.1, 1.0):
            engine, prompts = stack.enter_context(stubbed_engine(Stubbed(0)))
            params = SamplingParams(max_tokens=2 * STEPS, repetition_penalty=penalty, **fields)
            runs.append(engine.run([engine.prepare(prompt, params) for prompt in prompts]))
            list(islice(runs[-1], 8))
        seconds = [0.0, 0.0]
        for turn in range(STEPS // 4):
            start = time.thread_time()
            list(islice(runs[turn % 2], 8))
            seconds[turn % 2] += time.thread_time() - start
    return seconds[0], seconds[1]


def one_round() -> dict[str, float]:
    figures = {case: 1e3 * measure(fields, 0)[0] for case, fields in CASES.items()}
    for case, fields in CASES.items():
        figures[f"busy {case}"] = 100 * STEP_SECONDS / measure(fields, STEP_SECONDS)[1]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter with another version")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    logging.disable()  # the stubbed device would warn of its fallbacks
    if given.worker:
        print(json.dumps(one_round()))
        return
    print_row(["Case", "Host time with a repetition penalty, over that without"], heading=True)
    for case in ("Greedy", "Top-k and top-p"):
        costs = [penalty_cost(CASES[case]) for _ in range(given.rounds)]
        print_row([case, ratio([cost[0] for cost in costs], [cost[1] for cost in costs])])
    print()
    pythons = [sys.executable, *filter(None, [given.baseline])]
    rounds = [
        [json.loads(subprocess.check_output([python, __file__, "--worker"])) for python in pythons]
        for _ in range(given.rounds)
    ]
    heading = [
        "Case",
        "Host ms a step",
        "Device busy, %",
        "Baseline ms",
        "Baseline busy, %",
        "Ratio",
    ]
    print_row(heading if given.baseline else heading[:3], heading=True)
    for case in CASES:
        cells, times = [case], []
        for version in zip(*rounds, strict=True):
            times.append([figures[case] for figures in version])
            busy = median(figures[f"busy {case}"] for figures in version)
            cells += [f"{median(times[-1]):.2f}", f"{busy:.1f}"]
        print_row([*cells, ratio(*times)] if given.baseline else cells)


if __name__ == "__main__":
    main()
