"""Embedding beside sentence-transformers, in turn. Run it on an idle machine.

--peer-python is an interpreter with `sentence-transformers[onnx,openvino]` and `datasets`.
Uninstall openvino-telemetry from it first.
"""

import argparse
import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from peers.home import NO_TELEMETRY
from workloads import print_row, ratio

from polyrail import Engine

WORDS = "the tide comes in twice a day and small boats go out with it to fish for herring"
CONTESTS = {"torch": None, "onnx": "int8", "openvino": "int8"}
"""Each of the peer's backends, with the quantisation that Polyrail has beside it."""


def uneven_texts(count: int) -> list[str]:
    """Their lengths are log-normal, around 40 words, and from 3 to 240."""
    draw = random.Random(0)
    lengths = (min(240, max(3, int(draw.lognormvariate(3.7, 0.8)))) for _ in range(count))
    return [" ".join(draw.choices(WORDS.split(), k=length)) for length in lengths]


@contextmanager
def peer(python: str, model: str, backend: str, texts: list[str]) -> Iterator[Callable[[], float]]:
    """Gives a function that has the peer embed the texts, and returns the seconds that it took."""
    command = python, Path(__file__).with_name("embedding_peer.py"), model, backend
    pipe, variables = subprocess.PIPE, os.environ | NO_TELEMETRY
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:
        print(json.dumps(texts), file=process.stdin)

        def seconds() -> float:
            print(file=process.stdin, flush=True)
            for line in process.stdout or ():
                if line.startswith("seconds "):
                    return float(line.split()[1])
            raise SystemExit(f"sentence-transformers failed with the {backend} backend.")

        yield seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    texts = uneven_texts(given.texts)

    print_row(["texts/s", "Polyrail", "peer", "ratio (range)"], heading=True)
    for backend, quantization in CONTESTS.items():
        with (
            peer(given.peer_python, given.model, backend, texts) as peers_seconds,
            Engine(given.model, device="cpu", quantization=quantization) as engine,
        ):
            ours, theirs = list[float](), list[float]()
            for _ in range(1 + given.rounds):  # The first round warms up.
                theirs.append(len(texts) / peers_seconds())
                time.sleep(0.3)  # Until the other's idle threads have stopped spinning.
                start = time.perf_counter()
                engine.embed(texts)
                ours.append(len(texts) / (time.perf_counter() - start))
                time.sleep(0.3)
            medians = [f"{median(one[1:]):.0f}" for one in (ours, theirs)]
            label = f"{quantization or 'float32'}, {backend}"
            print_row([label, *medians, ratio(ours[1:], theirs[1:])])
    print(f"\nOn {engine.info.device_description}.")


if __name__ == "__main__":
    main()
