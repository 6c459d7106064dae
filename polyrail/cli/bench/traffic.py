"""Sends many requests on a schedule, and summarises their latency and throughput."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, quantiles
from typing import Any

from polyrail.cli.bench.client import ServerError, Timing

PERCENTILES = (50, 90, 99)

Outcome = Timing | ServerError


@dataclass(frozen=True)
class Traffic:
    concurrency: int | None
    """The most requests that are open at once."""
    rate: float | None
    """Requests per second. If None, a request is sent as soon as `concurrency` allows."""
    input_len: int
    output_len: int
    requests: int


def drive(traffic: Traffic, send: Callable[[float], Timing]) -> tuple[list[Outcome], float]:
    """Returns each request's outcome and the total seconds. `send` gets each scheduled time."""
    outcomes: list[Outcome] = []
    room = threading.Semaphore(traffic.concurrency or traffic.requests)

    def run(due: float) -> None:
        try:
            outcomes.append(send(due))
        except ServerError as error:
            outcomes.append(error)
        finally:
            room.release()

    threads = []
    gaps = random.Random(0)  # Poisson arrivals, seeded so that every run has the same ones.
    start = due = time.perf_counter()
    for _ in range(traffic.requests):
        time.sleep(max(0, due - time.perf_counter()))
        room.acquire()
        sent = due if traffic.rate else time.perf_counter()
        # A daemon, so that Ctrl-C does not wait for the server.
        threads.append(threading.Thread(target=run, args=[sent], daemon=True))
        threads[-1].start()
        due += gaps.expovariate(traffic.rate) if traffic.rate else 0
    for thread in threads:
        thread.join()
    return outcomes, time.perf_counter() - start


def figures(outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    """Computes throughput and latency over the requests that succeeded."""
    done = [one for one in outcomes if isinstance(one, Timing)]
    prompts = [one.usage["prompt_tokens"] for one in done if "prompt_tokens" in one.usage]
    output_tokens = sum(one.output_tokens for one in done)
    several = [one for one in done if len(one.chunks) > 1 and one.output_tokens > 1]
    return {
        "failed": len(outcomes) - len(done),
        "seconds": seconds,
        "input_tokens": sum(prompts) if prompts else None,
        "output_tokens": output_tokens,
        "requests_per_s": len(done) / seconds,
        "output_tokens_per_s": output_tokens / seconds,
        "ttft_ms": _distribution(one.chunks[0] - one.sent for one in done),
        "itl_ms": _distribution(
            late - early for one in done for early, late in pairwise(one.chunks)
        ),
        "tpot_ms": _distribution(
            (one.chunks[-1] - one.chunks[0]) / (one.output_tokens - 1) for one in several
        ),
        "latency_ms": _distribution(one.ended - one.sent for one in done),
    }


def _distribution(seconds: Iterable[float]) -> dict[str, float] | None:
    if not (times := [1e3 * one for one in seconds]):
        return None
    cuts = quantiles(times, n=100, method="inclusive") if len(times) > 1 else times * 99
    return {"mean": fmean(times)} | {f"p{rank}": cuts[rank - 1] for rank in PERCENTILES}
