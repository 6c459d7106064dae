"""Tiny checkpoints with random weights, written without transformers."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

from polyrail.models.checkpoints.checkpoint import WEIGHTS
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.quantized.rounding import rounded
from polyrail.models.quantized.swap import quantization_of, swap_ops
from polyrail.models.registry import skeleton
from polyrail.ops import Op

VOCABULARY = 331
SIDES = ("encoder", "decoder")

SIZES: dict[str, dict[str, Any]] = {
    # Heads of 128 and of 64, which vendors' attention kernels serve.
    "llama": {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
    },
    "gpt2": {"n_embd": 128, "n_inner": 192, "n_layer": 2, "n_head": 2},
    "bart": {
        "d_model": 128,
        **{f"{side}_layers": 2 for side in SIDES},
        **{f"{side}_attention_heads": 2 for side in SIDES},
        **{f"{side}_ffn_dim": 192 for side in SIDES},
    },
}

GAIN = 1.5
"""Under the usual initialisation attention is almost even, which hides wrong positions."""


def write_checkpoint(
    folder: Path, family: str, dtype: torch.dtype, context: int, quantization: str | None = None
) -> None:
    """The weights are floats, and such that loading them with `quantization` changes none."""
    config = SIZES[family] | {"model_type": family, "vocab_size": VOCABULARY}
    config |= {"max_position_embeddings": context, "n_positions": context}
    (folder / "config.json").write_text(json.dumps(config))
    model = skeleton(Config(config))
    swap_ops(model, quantization, {})
    weights = _stored_weights(model, dtype)
    save_file({name: values.contiguous() for name, values in weights}, folder / WEIGHTS)


def _stored_weights(model: Decoder, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Random parameters, under the names and in the layouts of the family's checkpoints."""
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        values = _scaled(torch.randn(parameter.shape, generator=random), kind).to(dtype)
        if scheme := quantization_of(cast(Op, model.get_submodule(path).op), kind):
            values = scheme.expand(rounded([values], values.shape, scheme, values.device))
        parts = model.names.parts(model, name)
        for part, rows in zip(parts, values.split([part.shape[0] for part in parts]), strict=True):
            yield part.name, (rows.t() if part.transposed else rows).clone()


def _scaled(noise: Tensor, kind: str) -> Tensor:
    if kind == "bias":
        return 0.1 * noise
    return 1 + 0.3 * noise if noise.ndim == 1 else GAIN * noise / math.sqrt(noise.shape[1])
