"""An engine's process that saves its logits for some prompts and their forced outputs."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from peers.engines import Job


def main(module: str, job: str, folder: str) -> None:
    """Reads `texts.json` in the folder, and writes `0.npy`, `1.npy` and so on beside it."""
    score = import_module(f"peers.engines.{module}").scorer(Job(**json.loads(job)))
    for index, (prompt, output) in enumerate(json.loads(Path(folder, "texts.json").read_text())):
        np.save(Path(folder, f"{index}.npy"), score(prompt, output))


if __name__ == "__main__":
    main(*sys.argv[1:])
