"""Embedding beside sentence-transformers, in turn. Run it on an idle machine.

It needs sentence-transformers, and for int8 also onnx and onnxruntime.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from workloads import print_row, ratio

from polyrail import Engine

WORDS = "the tide comes in twice a day and small boats go out with it to fish for herring"
BATCH = 32


def uneven_texts(count: int) -> list[str]:
    """Their lengths are log-normal, around 40 words, and from 3 to 240."""
    draw = random.Random(0)
    lengths = (min(240, max(3, int(draw.lognormvariate(3.7, 0.8)))) for _ in range(count))
    return [" ".join(draw.choices(WORDS.split(), k=length)) for length in lengths]


def onnx_int8(model: Any, folder: Path) -> Callable[[list[str]], object]:
    """What sentence-transformers' ONNX backend runs: sorted batches, and dynamic quantisation."""
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    class Bare(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model[0].auto_model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
            return self.inner(input_ids=ids, attention_mask=mask).last_hidden_state

    sample = model.tokenizer(["a", "a b"], padding=True, return_tensors="pt")
    torch.onnx.export(
        Bare().eval(),
        (sample.input_ids, sample.attention_mask),
        folder / "float.onnx",
        input_names=["ids", "mask"],
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in ("ids", "mask")},
        dynamo=False,
    )
    quantize_dynamic(
        folder / "float.onnx", folder / "int8.onnx", per_channel=True, weight_type=QuantType.QUInt8
    )
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / "int8.onnx")

    def embed(texts: list[str]) -> object:
        texts, vectors = sorted(texts, key=len), []
        for start in range(0, len(texts), BATCH):
            batch = model.tokenizer(texts[start : start + BATCH], padding=True, return_tensors="np")
            mask = batch.attention_mask
            (hidden,) = session.run(None, {"ids": batch.input_ids, "mask": mask})
            sums = np.einsum("btw,bt->bw", hidden, mask.astype(np.float32))
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return vectors

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    texts = uneven_texts(given.texts)
    theirs = SentenceTransformer(given.model, device="cpu")

    with_torch = partial(theirs.encode, batch_size=BATCH)
    print_row(["texts/s", "Polyrail", "peer", "ratio (range)"], heading=True)
    with TemporaryDirectory() as folder:
        for quantization in (None, "int8"):
            peer = onnx_int8(theirs, Path(folder)) if quantization else with_torch
            with Engine(given.model, device="cpu", quantization=quantization) as engine:
                rates: tuple[list[float], list[float]] = [], []
                for _ in range(1 + given.rounds):  # The first round warms up.
                    for embed, its_rates in zip((engine.embed, peer), rates, strict=True):
                        time.sleep(0.3)  # Until the other's idle threads have stopped spinning.
                        start = time.perf_counter()
                        embed(texts)
                        its_rates.append(len(texts) / (time.perf_counter() - start))
                ours, others = (one[1:] for one in rates)
                medians = [f"{median(one):.0f}" for one in (ours, others)]
                print_row([quantization or "float32", *medians, ratio(ours, others)])
    print(f"\nOn {engine.info.device_description}.")


if __name__ == "__main__":
    main()
