"""The time to the first token about an image, beside transformers. Run it on an idle machine."""

import argparse
import time
from statistics import median

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from workloads import print_row, ratio

from polyrail import Engine, SamplingParams


def question(seed: int, width: int, height: int) -> list[dict[str, object]]:
    """Each seed gives another image, so that no cache can serve it."""
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this image."}]
    return [{"role": "user", "content": parts}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768], metavar="PIXELS")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    processor = AutoProcessor.from_pretrained(given.model)
    model = AutoModelForImageTextToText.from_pretrained(
        given.model, dtype=getattr(torch, given.dtype)
    )

    def with_transformers(chat: list[dict[str, object]]) -> None:
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        model.generate(**inputs, max_new_tokens=1, do_sample=False)

    with Engine(given.model, device="cpu", dtype=given.dtype) as engine:

        def with_polyrail(chat: list[dict[str, object]]) -> None:
            engine.chat(chat, SamplingParams(max_tokens=1))

        ours: list[float] = []
        theirs: list[float] = []
        for seed in range(given.rounds):
            for ask, seconds in ((with_polyrail, ours), (with_transformers, theirs)):
                time.sleep(0.3)  # Until the other's idle threads have stopped spinning.
                start = time.perf_counter()
                ask(question(seed, *given.size))
                seconds.append(time.perf_counter() - start)
        print_row(["Polyrail, s", "transformers, s", "speed-up (range)"], heading=True)
        print_row([f"{median(ours):.2f}", f"{median(theirs):.2f}", ratio(theirs, ours)])
        print(f"\nOn {engine.info.device_description}.")


if __name__ == "__main__":
    main()
