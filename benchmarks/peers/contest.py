"""The engines take turns, since a machine's speed drifts."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count

from peers.conversions import converted
from peers.engines import Job
from peers.home import Home, checkpoint
from peers.limit import Shape
from peers.results import Cell
from peers.suites import NAMES, OURS, SUITES
from peers.worker import Worker

WARM_TOKENS = 256


@dataclass(frozen=True)
class Contest:
    """A suite at one precision."""

    suite: str
    bits: int
    workloads: list[str]
    engines: list[str]

    def jobs(self, home: Home, threads: int) -> dict[str, Job]:
        """Converts the model for each engine, if it has not been yet."""
        suite = SUITES[self.suite]
        context = max(one.context for one in suite.workloads.values())
        longest = context + max(one.tokens_in + one.tokens_out for one in suite.workloads.values())
        weights = {one: converted(home, one, suite.model, self.bits) for one in self.engines}
        return {
            engine: Job(str(path), self.bits, threads, longest, context)
            for engine, path in weights.items()
        }

    def run(
        self,
        home: Home,
        jobs: Mapping[str, Job],
        rounds: int,
        budget: float,
        probe: Callable[[], None],
    ) -> Iterator[Cell]:
        """Yields a cell each time that it has grown."""
        config = checkpoint(SUITES[self.suite].model) / "config.json"
        shape = Shape.of(json.loads(config.read_text()))
        with ExitStack() as held:
            workers = {
                engine: held.enter_context(closing(Worker(home, engine, job)))
                for engine, job in jobs.items()
            }
            for name in self.workloads:
                cell = Cell(self.suite, self.bits, name, shape)
                _warm_up(cell, workers)
                yield from play(cell, workers, rounds, budget, probe)


def play(
    cell: Cell, workers: Mapping[str, Worker], rounds: int, budget: float, probe: Callable[[], None]
) -> Iterator[Cell]:
    """Plays all the rounds of a cell, and yields it after each turn."""
    for done in count():
        if not (playing := cell.next_round(list(workers), done, rounds, budget)):
            return
        for engine in workers.keys() - playing:
            cell.missed.setdefault(engine, []).append(done)
        probe()  # A shared host's speed changes, so the limit is read just before our turn.
        yield from _round(cell, {engine: workers[engine] for engine in playing})


def _warm_up(cell: Cell, workers: Mapping[str, Worker]) -> None:
    """Loads the model, reads the context, and lets each engine prepare for the batch's size."""
    workload = cell.workload
    short = replace(workload, tokens_in=min(workload.tokens_in, WARM_TOKENS // workload.requests))
    for worker in workers.values():
        for _ in range(2 if workload.context else 1):  # The second finds the context cached.
            worker.time(short.prompts(), min(workload.tokens_out, 4), workload.beams)


def _round(cell: Cell, workers: Mapping[str, Worker]) -> Iterator[Cell]:
    workload = cell.workload
    prompts = workload.prompts()
    for engine, worker in workers.items():
        patience = cell.patience(engine)
        seconds = worker.time(prompts, workload.tokens_out, workload.beams, patience)
        if seconds is not None:
            cell.seconds.setdefault(engine, []).append(seconds)
            outcome = f"{workload.counted / seconds:.1f} in {seconds:.2f} s"
        else:
            assert patience is not None
            cell.ended[engine] = patience
            outcome = f"under {workload.counted / patience:.1f}, ended"
        if engine == OURS:
            assert worker.weight_bytes is not None
            cell.weight_bytes = worker.weight_bytes
        title = f"{cell.suite}, {cell.bits}-bit, {cell.name}"
        print(f"{title}: {NAMES[engine]} {outcome}", file=sys.stderr)
        yield cell
