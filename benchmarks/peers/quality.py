"""The mean KL divergence of each engine's quantised model from the original.

The text and the arithmetic are those of `quantized_quality.py`. The original is run by transformers
in float32, so that no engine is compared with its own rounding.
"""

import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from quantized_quality import LENGTH, cached_predictions, manual_windows
from torch import Tensor

from peers.conversions import converted
from peers.engines import Job
from peers.home import BenchError, Home, checkpoint
from peers.results import Quality, Variant
from peers.suites import BASELINE, NAMES, module_of
from polyrail.evaluate.divergence import Windows, compare, log_probabilities, scored_positions

PROMPT_LENGTH = scored_positions(LENGTH).start + 1
"""The tokens of a window that come before its first scored one."""


def measure_quality(home: Home, variant: Variant, count: int, threads: int) -> Quality:
    model, bits, engine = variant
    windows = _windows(model, count)
    original = cached_predictions(
        home.folder / "models" / f"{Path(model).name}-predictions.pt",
        [str(checkpoint(model)), windows],
        lambda: _predict(home, Variant(model, 32, BASELINE), windows, threads),
    )
    found = compare(original, _predict(home, variant, windows, threads), windows)
    return Quality(model, bits, engine, count, found.mean_kl)


def _windows(model: str, count: int) -> Windows:
    windows = manual_windows(model, count)
    if len(windows[-1]) < LENGTH:
        whole = sum(len(window) == LENGTH for window in windows)
        raise BenchError(f"The text has only {whole} windows for {model}. Lower --kl-windows.")
    config = json.loads((checkpoint(model) / "config.json").read_text())
    # An encoder reads the first half, and the decoder is forced to give the second. Each half
    # gets the special tokens that the model was trained with.
    for window in windows if config.get("is_encoder_decoder") else ():
        window[0] = window[PROMPT_LENGTH] = config["bos_token_id"]
        window[PROMPT_LENGTH - 1] = config["eos_token_id"]
    return windows


def _predict(home: Home, variant: Variant, windows: Windows, threads: int) -> list[Tensor]:
    """Returns each window's log-probabilities, from a process that runs only this engine."""
    model, bits, engine = variant
    job = Job(str(converted(home, engine, model, bits)), bits, threads, LENGTH, context=0)
    python, variables = home.launcher(module := module_of(engine))
    with TemporaryDirectory(dir=home.folder) as folder:
        texts = [(window[:PROMPT_LENGTH], window[PROMPT_LENGTH:]) for window in windows]
        Path(folder, "texts.json").write_text(json.dumps(texts))
        command = ("-m", "peers.engines.save_logits", module, json.dumps(asdict(job)), folder)
        doing = f"Scoring {Path(model).name} in {bits} bits with {NAMES[engine]}"
        home.run(doing, python, *command, variables=variables)
        saved = (np.load(Path(folder, f"{index}.npy")) for index in range(len(windows)))
        return [log_probabilities(torch.from_numpy(logits)) for logits in saved]
