from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides
from polyrail.models.families.mixtures import router_op, with_routed_experts
from polyrail.models.families.qwen3 import is_dense
from polyrail.models.layers.blocks import Mlp, SelfAttention
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for


class QwenMixture(Llama):
    """Routed experts, and a shared expert that has a sigmoid gate."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.names = with_routed_experts(self.names, config, "num_experts", shared="shared_expert")

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        if is_dense(config, index) or not config.count("num_experts"):
            return super().make_mlp(config, index)
        router = Router(
            router_op(config, "num_experts", renormalised=config.flag("norm_topk_prob"))
        )
        experts = experts_for(router, config.size("moe_intermediate_size"), self.gate)
        shared = Mlp(self.width, config.size("shared_expert_intermediate_size"), self.gate, False)
        return RoutedMoE(router, experts, shared, gates_shared=True)


class Qwen2Moe(QwenMixture):
    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 16,
            "sliding_window": 4096,
        }
    )

    def window(self, config: Config, index: int) -> int | None:
        usual = index % 2 == 0 and index < config.number("max_window_layers", 28)
        if config.flag("use_sliding_window") and slides(config, index, usual):
            return config.size("sliding_window")
        return None

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return SelfAttention(self.width, op, config.flag("qkv_bias", True), out_bias=False)
