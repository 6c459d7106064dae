"""LoRA steps beside transformers and PEFT, padded and packed. Run it on an idle machine."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening
from workloads import print_row, ratio

from polyrail.core.distributed.topology import Topology
from polyrail.models.loading.hub import fetch
from polyrail.train.data.examples import Example
from polyrail.train.output import OutputDir
from polyrail.train.parallel_context import open_parallel_context
from polyrail.train.run import Run
from polyrail.train.settings import Settings

RANK, BATCH, RATE, UNSCORED = 16, 8, 2e-4, -100
WORDS = ("sky", "sea", "blue", "green", "is", "and", "the", "wide", "a", "light")
"""Each is one token."""

Collate = Callable[[list[dict[str, list[int]]]], dict[str, Any]]


def write_examples(path: Path, count: int) -> None:
    """Prompts and answers of log-normal lengths, with a median of 40 tokens each."""
    draw = random.Random(0)

    def text() -> str:
        return " ".join(draw.choices(WORDS, k=1 + min(400, int(40 * draw.lognormvariate(0, 0.9)))))

    path.write_text(
        "".join(json.dumps({"src": text(), "tgt": text()}) + "\n" for _ in range(count))
    )


def padded(rows: list[dict[str, list[int]]]) -> dict[str, Any]:
    """To the batch's longest, and no further."""

    def stacked(lists: list[list[int]], filler: int) -> torch.Tensor:
        longest = max(map(len, lists))
        return torch.tensor([one + [filler] * (longest - len(one)) for one in lists])

    return {
        "input_ids": stacked([row["input_ids"] for row in rows], 0),
        "attention_mask": stacked([[1] * len(row["labels"]) for row in rows], 0),
        "labels": stacked([row["labels"] for row in rows], UNSCORED),
    }


class Peer:
    def __init__(
        self, folder: Path, on: torch.device, dtype: torch.dtype, collate: Collate
    ) -> None:
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        self._model = get_peft_model(base, config).to(on).train()
        self._trained = [one for one in self._model.parameters() if one.requires_grad]
        self._adam = torch.optim.AdamW(self._trained, lr=RATE, weight_decay=0, fused=True)
        self._on, self._collate = on, collate

    def step(self, examples: list[Example]) -> float:
        rows = []
        for ids, scored in (row for example in examples for row in example.rows):
            labels = [
                int(x) if on else UNSCORED for x, on in zip(ids, [False, *scored], strict=True)
            ]
            rows.append({"input_ids": ids.tolist(), "labels": labels})
        inputs = {name: x.to(self._on) for name, x in self._collate(rows).items()}
        loss = self._model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1)
        self._adam.step()
        self._adam.zero_grad()
        return float(loss.detach())


def contest(run: Run, peers: dict[str, Peer], wait: Callable[[], None]) -> None:
    """They take turns at the same batches. The first is not timed, and checks their losses."""
    steps: dict[str, Callable[[int], float]] = {"Polyrail": lambda step: run.step(step)["loss"]}
    for name, peer in peers.items():
        steps[name] = lambda step, peer=peer: peer.step(run.order.examples(step))  # type: ignore[misc]
    losses = [step(1) for step in steps.values()]
    assert max(losses) - min(losses) < 0.01 * losses[0], f"The losses differ: {losses}"
    rates: dict[str, list[float]] = {name: [] for name in steps}
    useful = []
    for number in range(2, run.steps + 1):
        lengths = [len(row.ids) for one in run.order.examples(number) for row in one.rows]
        useful.append(sum(lengths) / (max(lengths) * len(lengths)))
        for name, step in steps.items():
            start = time.perf_counter()
            step(number)
            wait()
            rates[name].append(sum(lengths) / (time.perf_counter() - start))
    ours = rates.pop("Polyrail")
    print_row(["", "Useful tokens/s", "Polyrail's ratio (range)"], heading=True)
    print_row(["Polyrail", f"{median(ours):.0f}", ""])
    for name, theirs in rates.items():
        print_row([f"transformers and PEFT, {name}", f"{median(theirs):.0f}", ratio(ours, theirs)])
    print(f"\n{1 - median(useful):.0%} of the median padded batch is padding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        write_examples(data := Path(work, "data.jsonl"), BATCH * (given.rounds + 1))
        settings = Settings(
            **{name: getattr(given, name) for name in ("model", "device", "dtype")},
            data=str(data),
            output_dir=f"{work}/out",
            lora_rank=RANK,
            batch_size=BATCH,
            learning_rate=RATE,
        )
        with open_parallel_context(settings, Topology.find(settings.engine)) as ranks:
            run = Run("sft", settings, ranks, OutputDir(settings))
            folder, dtype = (
                fetch(given.model, settings.hub, weights=True),
                getattr(torch, given.dtype),
            )
            collates: dict[str, Collate] = {
                "padded": padded,
                "packed": DataCollatorWithFlattening(),
            }
            peers = {
                name: Peer(folder, ranks.torch_device, dtype, one) for name, one in collates.items()
            }
            contest(run, peers, ranks.device.synchronize)
            print(f"In {given.dtype}, on {ranks.device.description}.")


if __name__ == "__main__":
    main()
