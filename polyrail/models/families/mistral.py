from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides
from polyrail.models.layers.blocks import MoE
from polyrail.models.weight_names import WeightNames


class Mistral(Llama):
    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        }
    )

    def window(self, config: Config, index: int) -> int | None:
        if "sliding_window" in config.values and slides(config, index, otherwise=True):
            return config.size("sliding_window")
        return None


class Mixtral(Mistral):
    dialect = Mistral.dialect | ConfigSchema(
        defaults={"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        spellings={"num_local_experts": ("num_local_experts", "num_experts")},
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        experts = config.size("num_local_experts", 8)
        self.names = with_experts(self.names, "block_sparse_moe", experts, ("w1", "w3", "w2"))

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        experts = config.size("num_local_experts", 8)
        return MoE(
            ops.Experts(
                experts=experts,
                chosen=chosen_experts(config, experts, default=2),
                width=self.width,
                inner=config.size("intermediate_size"),
                renormalised=True,
                activation=self.gate,
            )
        )


def chosen_experts(config: Config, experts: int, default: int) -> int:
    if (chosen := config.size("num_experts_per_tok", default)) > experts:
        raise config.complaint("num_experts_per_tok", f"at most the {experts} experts")
    return chosen


def with_experts(
    names: WeightNames, moe: str, experts: int, gate_up_down: tuple[str, str, str]
) -> WeightNames:
    def stored(parts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            f"layers.{{}}.{moe}.experts.{expert}.{part}.weight"
            for expert in range(experts)
            for part in parts
        )

    return names.but(
        layers={"blocks.{}.mlp.router": f"layers.{{}}.{moe}.gate"},
        parameters={
            "blocks.{}.mlp.experts.up": stored(gate_up_down[:2]),
            "blocks.{}.mlp.experts.down": stored(gate_up_down[2:]),
        },
    )
