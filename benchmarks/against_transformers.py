"""Polyrail beside transformers, in turn, on the same threads. Run it on an idle machine.

Prompts are fresh random ids, lengths are forced, and prefix caching is off.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from polyrail import Engine, SamplingParams
from polyrail.devices import Device

Generate = Callable[[list[list[int]], int], list[list[int]]]


@dataclass(frozen=True)
class Workload:
    requests: int
    tokens_in: int
    tokens_out: int

    def tokens_per_second(self, generate: Generate, vocabulary: int) -> float:
        """Output tokens over the whole call or, where only one comes out, input tokens."""
        prompts = [
            random.choices(range(vocabulary), k=self.tokens_in) for _ in range(self.requests)
        ]
        start = time.perf_counter()
        outputs = generate(prompts, self.tokens_out)
        seconds = time.perf_counter() - start
        assert [len(output) for output in outputs] == [self.tokens_out] * self.requests
        return (
            self.requests * (self.tokens_out if self.tokens_out > 1 else self.tokens_in) / seconds
        )


WORKLOADS = {
    "decode": Workload(1, 8, 64),
    "prefill": Workload(1, 512, 1),
    "batch": Workload(16, 128, 128),
}


def bandwidth(device: Device) -> float:
    """The best bytes per second at which torch reads the device's memory."""
    memory = torch.ones(1 << 28, device=device.torch_device)
    times = []
    for _ in range(10):
        device.synchronize()
        start = time.perf_counter()
        memory.sum()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return memory.nbytes / min(times)


def load_peer(model: str, dtype: torch.dtype, on: torch.device, random_weights: bool) -> Any:
    if not random_weights:
        peer: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return peer.to(on)
    with on:
        return AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(model), dtype=dtype
        ).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--transformers-dtype", help="by default, the one that Polyrail runs in")
    given = parser.parse_args()

    options = {"device": given.device, "random_weights": given.random_weights}
    # A small cache leaves the peer its share of the device.
    engine = Engine(given.model, prefix_caching=False, kv_cache_memory="2GB", **options)
    runner = engine._loop.runner
    on = runner.device.torch_device
    dtype = getattr(torch, given.transformers_dtype or "", runner.dtype)
    peer = load_peer(given.model, dtype, on, given.random_weights)

    def ours(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return [result.outputs[0].token_ids for result in engine.generate(prompts, params)]

    @torch.inference_mode()
    def theirs(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=on)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        mask = torch.ones_like(ids)
        whole: torch.Tensor = peer.generate(ids, attention_mask=mask, do_sample=False, **lengths)
        return whole[:, ids.shape[1] :].tolist()

    def both(workload: Workload) -> list[float]:
        return [workload.tokens_per_second(run, runner.vocab_size) for run in (ours, theirs)]

    for workload in WORKLOADS.values():  # each shape may compile a kernel or record a graph
        both(replace(workload, tokens_out=min(workload.tokens_out, 4)))
    print(f"{given.model} on {runner.device.description}\n")
    print(f"| tokens/s | Polyrail, {runner.dtype} | transformers, {dtype} | ratio (range) |")
    print("|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        rates = [both(workload) for _ in range(given.rounds)]
        our_rate, their_rate = map(statistics.median, zip(*rates, strict=True))
        ratios = [mine / other for mine, other in rates]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {our_rate:.1f} | {their_rate:.1f} | {ratio} |", flush=True)
    rate = bandwidth(runner.device)
    limit = rate / runner.weight_bytes
    print(
        f"\ntorch reads {rate / 1e9:.0f} GB/s here. At that rate, decode is {limit:.0f} tokens/s."
    )


if __name__ == "__main__":
    main()
