from dataclasses import replace

from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides
from polyrail.models.families.mixtures import DOWN, UP, router_op
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for
from polyrail.models.weight_names import Stacked
from polyrail.ops.activation import SWIGLU_ALPHA, SWIGLU_LIMIT

CLAMPED_SWIGLU = ops.Activation(kind="silu", gated=True, variant="clamped")
YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Llama):
    """Attention sinks, a window in every other block, and experts with biases."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "sliding_window": 128,
            "num_experts_per_tok": 4,
            "rope_theta": 150000,
            "rope_parameters": YARN,
        },
        spellings={"num_local_experts": ("num_local_experts", "num_experts")},
        fixed={"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA},
    )
    names = Llama.names.but(
        layers={"blocks.{}.mlp.router": "layers.{}.mlp.router"},
        parameters={
            "blocks.{}.attention.attend.sinks": "layers.{}.self_attn.sinks",
            UP: "layers.{}.mlp.experts.gate_up_proj",
            f"{UP}_bias": "layers.{}.mlp.experts.gate_up_proj_bias",
            DOWN: "layers.{}.mlp.experts.down_proj",
            f"{DOWN}_bias": "layers.{}.mlp.experts.down_proj_bias",
        },
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        up_rows = 2 * config.size("intermediate_size")
        stacked = {
            UP: Stacked(up_rows, transposed=True, interleaved=True),
            f"{UP}_bias": Stacked(up_rows, interleaved=True),
            DOWN: Stacked(self.width, transposed=True),
            f"{DOWN}_bias": Stacked(self.width),
        }
        self.names = self.names.but(stacked=stacked)

    def window(self, config: Config, index: int) -> int | None:
        return config.size("sliding_window") if slides(config, index, index % 2 == 0) else None

    def attention_op(self, config: Config, index: int) -> ops.Attention:
        return replace(super().attention_op(config, index), has_sinks=True)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        router, inner = (
            Router(router_op(config, "num_local_experts"), bias=True),
            config.size("intermediate_size"),
        )
        return RoutedMoE(router, experts_for(router, inner, CLAMPED_SWIGLU, biased=True))
