"""The mean KL divergence and perplexity ratio of quantised models against their original.

The text is Python's reference manual: 8 windows of 512 tokens, with the second half of each scored.
Each model runs on the engine's own kernels, so its activations are quantised as they are in use.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from polyrail.core.options import EngineOptions
from polyrail.evaluate.divergence import Windows, compare, predict
from polyrail.models.loading.hub import fetch
from polyrail.text.tokenizer import Tokenizer

WINDOWS, LENGTH = 8, 512


def manual_windows(model: str, count: int) -> Windows:
    tokenizer = Tokenizer.load(fetch(model, "huggingface", weights=False))
    assert tokenizer is not None, f"{model} has no tokenizer"
    ids = tokenizer.encode("\n".join(topics.values())).ids
    return [ids[at : at + LENGTH] for at in range(0, count * LENGTH, LENGTH)]


def cached_predictions(
    cache: Path | None, made_from: list[object], make: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """Returns the predictions in the file if they were made from the same things, or new ones."""
    if cache and cache.exists() and (kept := torch.load(cache, mmap=True))["from"] == made_from:
        return list(kept["predictions"])
    predictions = make()
    if cache:
        draft = cache.with_name(f"{cache.name}.draft")  # An interruption leaves no half of it.
        torch.save({"from": made_from, "predictions": predictions}, draft)
        draft.replace(cache)
    return predictions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "variants", nargs="+", help="original, int8, int4, or a quantised checkpoint"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kv-cache-dtype", default="auto", help="of the variants alone")
    parser.add_argument("--windows", type=int, default=WINDOWS)
    parser.add_argument("--cache", type=Path, help="a file that keeps the original's predictions")
    given = parser.parse_args()

    shared = {"device": given.device, "dtype": given.dtype, "threads": given.threads}
    windows = manual_windows(given.model, given.windows)
    options = EngineOptions.named(shared)
    original = cached_predictions(
        given.cache,
        [given.model, options.dtype, windows],
        lambda: predict(given.model, options, windows),
    )
    print(f"| {given.model} | mean KL | perplexity ratio | same best token |\n|---|---|---|---|")
    for variant in given.variants:
        at_load = variant in ("int8", "int4")
        own = {"quantization": variant if at_load else None, "kv_cache_dtype": given.kv_cache_dtype}
        model = given.model if at_load or variant == "original" else variant
        predictions = predict(model, EngineOptions.named(shared | own), windows)
        found = compare(original, predictions, windows)
        figures = f"{found.mean_kl:.4f} | {found.perplexity_ratio:.3f} | {found.same_best:.1%}"
        print(f"| {variant} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
