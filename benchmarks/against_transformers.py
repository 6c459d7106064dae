"""Polyrail beside transformers, in turn, on the same threads. Run it on an idle machine.

Prompts are fresh random ids, lengths are forced, and prefix caching is off.
"""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import cyclopts
import torch
from transformers import AutoModelForCausalLM

from polyrail import Engine, SamplingParams
from polyrail.devices import survey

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


WARM_UP = Workload(2, 16, 4)
WORKLOADS = {
    "decode": Workload(1, 8, 64),
    "prefill": Workload(1, 512, 1),
    "batch": Workload(16, 128, 128),
}


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    rounds: int = 3,
    transformers_dtype: str = "bfloat16",
) -> None:
    """Prints a Markdown table of medians. Polyrail runs in bfloat16."""
    engine = Engine(model, device="cpu", dtype="bfloat16", prefix_caching=False)
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=transformers_dtype)

    def ours(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return [result.outputs[0].token_ids for result in engine.generate(prompts, params)]

    @torch.inference_mode()
    def theirs(prompts: list[list[int]], tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        mask = torch.ones_like(ids)
        whole: torch.Tensor = peer.generate(ids, attention_mask=mask, do_sample=False, **lengths)
        return whole[:, ids.shape[1] :].tolist()

    def both(workload: Workload) -> list[float]:
        return [workload.tokens_per_second(run, peer.config.vocab_size) for run in (ours, theirs)]

    both(WARM_UP)
    print(model, "on", *(finding.detail for finding in survey() if finding.name == "cpu"), "\n")
    print(f"| tokens/s | Polyrail | transformers, {transformers_dtype} | ratio (range) |")
    print("|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        rates = [both(workload) for _ in range(rounds)]
        our_rate, their_rate = map(statistics.median, zip(*rates, strict=True))
        ratios = [mine / other for mine, other in rates]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {our_rate:.1f} | {their_rate:.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
