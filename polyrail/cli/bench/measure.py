"""Times batches of made-up requests."""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Literal

from polyrail import OptionError, SamplingParams

if TYPE_CHECKING:
    from polyrail import Engine, Request


@dataclass(frozen=True)
class Workload:
    batch_size: int
    input_len: int
    output_len: int
    num_beams: int = 1


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Prefill lasts until every request has its first token, and decoding is the rest.

    With one output token nothing is decoded, and those figures are None.
    """

    seconds: float
    ttft_ms: float
    """The mean time from submitting a request to its first token."""
    itl_ms: float | None
    """The mean time between two tokens of a request."""
    prefill_tokens_per_s: float
    decode_tokens_per_s: float | None
    output_tokens_per_s: float
    """Over the whole run, prefill included."""
    decode_gb_per_s: float | None
    """The weights once for each step, and each sequence's keys and values."""
    preemptions: int


def check(engine: "Engine", workload: Workload) -> None:
    """Refuses a workload whose lengths the engine would not hold to."""
    request = _request(engine, workload, truncate="left")
    lengths = len(request.prompt_token_ids), request.max_output
    if lengths != (workload.input_len, workload.output_len):
        raise OptionError(
            f"{workload.input_len} tokens in and {workload.output_len} out exceed the limit of "
            f"{engine.max_length}. Lower --input-len, --output-len or --num-beams."
        )


def measure(engine: "Engine", workload: Workload, repeats: int) -> Figures:
    """The run of median length, after one more that warms up caches and captures."""
    run_once(engine, workload)
    runs = sorted((run_once(engine, workload) for _ in range(repeats)), key=lambda run: run.seconds)
    return runs[repeats // 2]


def run_once(
    engine: "Engine", workload: Workload, clock: Callable[[], float] = time.perf_counter
) -> Figures:
    requests = [_request(engine, workload) for _ in range(workload.batch_size)]
    preemptions = engine.stats().preemptions
    token_times: dict[Request, list[float]] = {request: [] for request in requests}
    num_tokens: Counter[Request] = Counter()
    start = clock()
    for served in engine.run(requests, stream=True):
        now = clock() - start
        for request, deltas in served.items():
            # A draft, or another replica, may give several tokens at once. A search shows none yet.
            num_tokens[request] += sum(len(delta.token_ids) for delta in deltas)
            times = token_times[request]
            times += [now] * max(1, num_tokens[request] - len(times))
    for request in requests:
        request.result()  # a request that failed must not pass for a fast one
    return _figures(
        engine, workload, list(token_times.values()), engine.stats().preemptions - preemptions
    )


def _request(
    engine: "Engine", workload: Workload, truncate: Literal["left"] | None = None
) -> "Request":
    params = SamplingParams(
        max_tokens=workload.output_len,
        ignore_eos=True,
        stop=(),
        temperature=0,
        num_beams=workload.num_beams,
        truncate=truncate,
    )
    return engine.prepare(
        random.choices(range(engine.info.vocab_size), k=workload.input_len), params
    )


def _figures(
    engine: "Engine", workload: Workload, token_times: list[list[float]], preemptions: int
) -> Figures:
    prefill = max(times[0] for times in token_times)
    seconds = max(times[-1] for times in token_times)
    decode = seconds - prefill
    # For each decoded token: when it came, and how many tokens it attended to.
    decoded = [
        (when, workload.input_len + place)
        for times in token_times
        for place, when in enumerate(times)
        if when > prefill
    ]
    steps = len({when for when, _ in decoded})
    attended = workload.num_beams * sum(context for _, context in decoded)
    read = steps * engine.info.weight_bytes + attended * engine.info.kv_bytes_per_token
    spans = fmean(times[-1] - times[0] for times in token_times)
    return Figures(
        seconds=seconds,
        ttft_ms=1e3 * fmean(times[0] for times in token_times),
        itl_ms=1e3 * spans / (workload.output_len - 1) if decoded else None,
        prefill_tokens_per_s=workload.batch_size * workload.input_len / prefill,
        decode_tokens_per_s=len(decoded) / decode if decoded else None,
        output_tokens_per_s=workload.batch_size * workload.output_len / seconds,
        decode_gb_per_s=read / decode / 1e9 if decoded else None,
        preemptions=preemptions,
    )
