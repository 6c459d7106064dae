"""Mamba2, and what the hybrids that use its mixer share with it."""

import math
from typing import Any

from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Norm
from polyrail.models.layers.blocks import OneBranchBlock
from polyrail.models.layers.recurrent import Mamba2Mixer
from polyrail.models.weight_names import Stacked, WeightNames

DEFAULT_CONTEXT = 131072
"""A model without positions has no limit of its own, and `max_model_len` may exceed this."""


def mixer_names(ours: str, stored: str) -> dict[str, Any]:
    """Arguments for `WeightNames.but`."""
    layers = {"in_proj": "in_proj", "conv": "conv1d", "norm": "norm", "out_proj": "out_proj"}
    vectors = {"a_log": "A_log", "dt_bias": "dt_bias", "skip": "D"}
    return {
        "layers": {f"{ours}.{key}": f"{stored}.{name}" for key, name in layers.items()},
        "parameters": {
            f"{ours}.recurrence.{key}": f"{stored}.{name}" for key, name in vectors.items()
        },
        "stacked": {f"{ours}.conv.weight": Stacked(1)},
    }


def make_mamba2_mixer(config: Config, head_dim: int, eps: float) -> Mamba2Mixer:
    """Takes a config in Mamba2's own spelling."""
    heads, (least, most) = config.size("num_heads"), _time_step_limits(config)
    op = ops.SelectiveScan(
        heads=heads,
        groups=config.divisor("n_groups", heads),
        key_dim=config.size("state_size"),
        value_dim=head_dim,
        min_time_step=least,
        max_time_step=most,
    )
    biases = config.flag("use_bias"), config.flag("use_conv_bias", True)
    return Mamba2Mixer(config.size("hidden_size"), op, config.size("conv_kernel", 4), eps, *biases)


def _time_step_limits(config: Config) -> tuple[float, float]:
    match config.values.get("time_step_limit", [0, math.inf]):
        # JSON has no infinity, so transformers writes an object in its place.
        case [int() | float() as least, {"__float__": "Infinity"}]:
            return least, math.inf
        case [int() | float() as least, int() | float() as most] if least <= most:
            return least, most
    raise config.complaint("time_step_limit", "a lower and an upper limit")


class Mamba2(Decoder):
    dialect = ConfigSchema(
        defaults={"num_heads": 128, "head_dim": 64, "state_size": 128, "n_groups": 8},
        fixed={"hidden_act": "silu", "rms_norm": True},
    )
    names = WeightNames(
        prefixes=("backbone.",),
        layers={
            "embedding": "embeddings",
            "blocks.{}.norm": "layers.{}.norm",
            "norm": "norm_f",
            "head": "lm_head",
        },
        embedding_copies=("embedding.weight",),
    ).but(**mixer_names("blocks.{}.mixer", "layers.{}.mixer"))
    context_length, extrapolates = DEFAULT_CONTEXT, True

    def __init__(self, config: Config) -> None:
        width, eps = config.size("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
        super().__init__(config, width)
        self.blocks = nn.ModuleList(
            OneBranchBlock(
                Norm("rms", width, eps), make_mamba2_mixer(config, config.size("head_dim"), eps)
            )
            for _ in range(config.size("num_hidden_layers"))
        )
        self.norm = Norm("rms", width, eps)
