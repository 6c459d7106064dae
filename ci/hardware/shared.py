"""What the stages have in common: the device, the models' shapes and the engine's messages."""

import json
import logging
import os
import random
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

DEVICE, OUT = os.environ["DEVICE"], Path(os.environ["HARDWARE_OUT"])
IS_TINY = bool(os.environ.get("HARDWARE_TINY"))

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {"qwen": (896, 4864, 24, 14, 2, 151936), "llama": (4096, 14336, 32, 32, 8, 128256)}
"""Those of Qwen2.5-0.5B and Llama-3-8B."""
TINY_SHAPE = (128, 256, 2, 4, 2, 512)

logging.basicConfig(format="%(message)s")
logging.getLogger("polyrail").setLevel(logging.INFO)


def config_of(model: str) -> dict[str, Any]:
    sizes = dict(zip(KEYS, TINY_SHAPE if IS_TINY else SHAPES[model], strict=True))
    return sizes | {
        "model_type": "qwen2" if model == "qwen" else "llama",
        "tie_word_embeddings": model == "qwen",
        "max_position_embeddings": 16384,
    }


def write_config(model: str) -> Path:
    """Returns a folder for `random_weights`. The runner deletes it."""
    folder = Path(mkdtemp())
    (folder / "config.json").write_text(json.dumps(config_of(model)))
    return folder


def random_ids(length: int) -> list[int]:
    return random.choices(range(TINY_SHAPE[-1]), k=length)
