"""A model's time a step, with the default cache, on the wall clock and on the device."""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch

from ci.hardware.shared import DEVICE, IS_TINY, OUT, random_ids, write_config
from polyrail import Engine, Request, SamplingParams

CONTEXT, STEPS = (32, 4) if IS_TINY else (1000, 24)
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-p with a penalty": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
}


def seconds_a_step(steps: Iterator[object]) -> float:
    start = time.perf_counter()
    count = len(list(islice(steps, STEPS)))
    return (time.perf_counter() - start) / count


def kernel_seconds_a_step(steps: Iterator[object], trace: str | None) -> Counter[str]:
    """The time of each of the device's kernels. It is empty if torch's profiler sees none."""
    with torch.profiler.profile() as profile:
        count = len(list(islice(steps, STEPS)))
    if trace:
        profile.export_chrome_trace(str(OUT / trace))
    events = (one for one in profile.key_averages() if one.device_type.name != "CPU")
    return Counter({event.key: event.self_device_time_total / 1e6 / count for event in events})


def show_slowest(kernels: Counter[str]) -> None:
    listed = (f"{name[:48]} {1e3 * seconds:.3f}" for name, seconds in kernels.most_common(12))
    print("  Kernels, in ms a step:", "; ".join(listed))


def decode(engine: Engine, prompts: list[list[int]], sampling: str, trace: str | None) -> None:
    params = SamplingParams(max_tokens=8 * CONTEXT, ignore_eos=True, **SAMPLING[sampling])
    requests = [engine.prepare(prompt, params) for prompt in prompts]
    with closing(engine.run(requests)) as steps:
        next(served for served in steps if len(served) == len(requests))  # all prompts are read
        wall, kernels = seconds_a_step(steps), kernel_seconds_a_step(steps, trace)
    on_device = kernels.total()
    read = engine.info.weight_bytes + len(prompts) * CONTEXT * engine.info.kv_bytes_per_token
    print(
        f"{len(prompts)} sequences, {sampling}: {1e3 * wall:.2f} ms a step, "
        f"{1e3 * on_device:.2f} ms on the device ({on_device / wall:.0%} busy), "
        f"{read / wall / 1e9:.0f} GB/s"
    )
    if len(prompts) in (1, 256):
        show_slowest(kernels)


def arrivals(engine: Engine) -> Iterator[Request | None]:
    """One short prompt in every step."""
    for _ in range(4 * STEPS):
        yield engine.prepare(
            random_ids(CONTEXT // 8), SamplingParams(max_tokens=STEPS, ignore_eos=True)
        )
        yield None


model, quantization = sys.argv[1], next(iter(sys.argv[2:]), None)
start = time.perf_counter()
with Engine(
    write_config(model), device=DEVICE, random_weights=True, quantization=quantization
) as engine:
    print(f"The start took {time.perf_counter() - start:.1f} s. {engine.info.dtype}")
    print(", ".join(f"{binding.op} on {binding.provider}" for binding in engine.info.ops))
    room = engine.stats().total_blocks * engine.info.block_size // (CONTEXT + 20 * STEPS)
    # The same prompts every time, so that the prefix cache spares their prefill.
    prompts = [random_ids(CONTEXT) for _ in range(256)]
    for size in (1, 8) if IS_TINY else (1, 8, 32, 64, 128, 256):
        if size > room:
            print(f"{size} sequences do not fit the KV cache")
            continue
        for sampling in SAMPLING if size in (1, 256) and not quantization else ["greedy"]:
            is_traced = (model, size, sampling) == ("qwen", 8, "greedy")
            decode(engine, prompts[:size], sampling, "trace.json.gz" if is_traced else None)
    for length in (CONTEXT, 8 * CONTEXT):
        start = time.perf_counter()
        engine.generate(random_ids(length), SamplingParams(max_tokens=1))
        print(f"A prompt of {length}: {1e3 * (time.perf_counter() - start):.1f} ms")
    with closing(engine.run(arrivals(engine))) as steps:
        seconds_a_step(steps)
        print(f"Steady arrivals: {1e3 * seconds_a_step(steps):.2f} ms a step")
