"""Teaches a model to answer with only the town of an order, from rewards and with no example.

python examples/grpo.py [MODEL] [--steps 30]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import Any

from polyrail import Engine, SamplingParams

GOODS = ("lamps", "chairs", "kettles", "rugs", "clocks", "vases")
TOWNS = ("Oslo", "Lima", "Paris", "Cairo", "Delhi", "Tokyo", "Rome", "Quito", "Berlin", "Madrid")
HELD_OUT_TOWNS = ("Vienna", "Dublin", "Sydney", "Boston", "Athens", "Lagos", "Seoul", "Prague")
MAX_TOKENS = 12


def closeness(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Gives partial credit, so that the model can learn before any answer is exactly right."""
    pairs = zip(completions, answer, strict=True)
    return [SequenceMatcher(None, text, town).ratio() for text, town in pairs]


def orders(towns: tuple[str, ...]) -> list[dict[str, str]]:
    draw, text = random.Random(0), "Order: send {} {} to {}. Where does this order go?"
    return [
        {"prompt": text.format(draw.randint(2, 99), goods, town), "answer": town}
        for goods, town in product(GOODS, towns)
    ]


def report(title: str, model: str, lora: Path | None) -> None:
    held_out = orders(HELD_OUT_TOWNS)
    questions = [[{"role": "user", "content": order["prompt"]}] for order in held_out]
    with Engine(model, lora=lora) as engine:
        results = engine.chat(questions, SamplingParams(max_tokens=MAX_TOKENS, temperature=0))
    answers = [result.outputs[0].text.strip(" .") for result in results]
    right = sum(text == order["answer"] for text, order in zip(answers, held_out, strict=True))
    print(f"{title}: {right} of {len(held_out)} right. {held_out[0]['prompt']} -> {answers[0]!r}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", default="30")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, adapter = Path(folder, "orders.jsonl"), Path(folder, "adapter")
        data.write_text("".join(json.dumps(order) + "\n" for order in orders(TOWNS)))
        report("Before", given.model, lora=None)
        command = [sys.executable, "-m", "polyrail", "train", "grpo", "--model", given.model]
        command += ["--data", str(data), "--output-dir", str(adapter), "--lora-rank", "16"]
        command += ["--reward", "exact_answer", "--reward", f"{__file__}:closeness"]
        command += ["--batch-size", "3", "--num-generations", "8", "--max-tokens", str(MAX_TOKENS)]
        command += ["--max-steps", given.steps, "--learning-rate", "5e-4"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        report("After", given.model, lora=adapter)


# The trainer imports this file for its reward.
if __name__ == "__main__":
    main()
