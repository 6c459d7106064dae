"""Decoding and memory beside llama.cpp, on the same GGUF files. Run it on an idle machine."""

import argparse
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from peers.conversions import gguf_file
from peers.engines import Job
from peers.home import Home
from peers.worker import Worker
from workloads import print_row, ratio

PROMPT, TOKENS = 16, 48
FILES = [
    *(f"360M:{kind}" for kind in ("BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")),
    *(f"1.7B:{kind}" for kind in ("Q4_K_M", "Q5_K_M", "Q6_K")),
]
MEASURE_MEMORY = """
import sys, psutil
from polyrail import Engine, SamplingParams
before = psutil.Process().memory_info().rss
engine = Engine(sys.argv[1], device="cpu")
engine.generate("Once upon a time", SamplingParams(max_tokens=16))
print(psutil.Process().memory_info().rss - before)
"""


def decoding_rate(worker: Worker, prompt: list[int]) -> float:
    """The time of a one-token answer is taken off, which leaves only the decoding steps."""
    short, long = (worker.time([prompt], tokens, 1) or 0 for tokens in (1, 1 + TOKENS))
    return TOKENS / (long - short)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="a size of SmolLM2 and a type")
    parser.add_argument("--home", type=Path, default=Path("build/peers"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    home, draw = Home(given.home), random.Random(0)
    print_row(["File", "Polyrail, tokens/s", "llama.cpp", "Ratio (range)", "Memory / file"], True)
    for size, kind in (name.split(":") for name in given.files):
        path = gguf_file(home, f"HuggingFaceTB/SmolLM2-{size}-Instruct", kind)
        job = Job(str(path), bits=16, threads=given.threads, longest=256, context=0)
        with (
            closing(Worker(home, "polyrail", job)) as ours,
            closing(Worker(home, "llamacpp", job)) as theirs,
        ):
            prompts = [draw.sample(range(100, 40_000), PROMPT) for _ in range(1 + given.rounds)]
            rounds = [[decoding_rate(one, prompt) for one in (ours, theirs)] for prompt in prompts]
        rates, others = map(list, zip(*rounds[1:], strict=True))
        memory = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, path]))
        figures = f"{median(rates):.1f}", f"{median(others):.1f}", ratio(rates, others)
        print_row([f"{size} {kind}", *figures, f"{memory / path.stat().st_size:.2f}"])


if __name__ == "__main__":
    main()
