from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.mistral import chosen_experts, with_experts
from polyrail.models.families.qwen2 import Qwen2
from polyrail.models.layers.blocks import MoE, NormedAttention

NORMED_ATTENTION = {
    **{f"blocks.{{}}.attention.{x}": f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"},
    **{f"blocks.{{}}.attention.{x}_norm": f"layers.{{}}.self_attn.{x}_norm" for x in "qk"},
}


class Qwen3(Qwen2):
    dialect = Qwen2.dialect | ConfigSchema(defaults={"head_dim": 128})
    names = Qwen2.names.but(layers=NORMED_ATTENTION)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return NormedAttention(self.width, op, config.flag("attention_bias"), self.eps)


class Qwen3Moe(Qwen3):
    dialect = Qwen2.dialect | ConfigSchema(
        defaults={"num_key_value_heads": 4, "num_experts": 128},
        spellings={"num_experts": ("num_experts", "num_local_experts")},
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config.changed(max_window_layers=0))  # A window applies to every block.
        parts = ("gate_proj", "up_proj", "down_proj")
        self.names = with_experts(self.names, "mlp", config.size("num_experts"), parts)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        if is_dense(config, index):
            return super().make_mlp(config, index)
        experts = config.size("num_experts")
        return MoE(
            ops.Experts(
                experts=experts,
                chosen=chosen_experts(config, experts, default=8),
                width=self.width,
                inner=config.size("moe_intermediate_size"),
                renormalised=config.flag("norm_topk_prob"),
                activation=self.gate,
            )
        )


def is_dense(config: Config, index: int) -> bool:
    """Whether a block of one of Qwen's mixtures has a plain MLP."""
    if not isinstance(dense := config.values.get("mlp_only_layers", []), list):
        raise config.complaint("mlp_only_layers", "a list of layer numbers")
    return index in dense or (index + 1) % config.size("decoder_sparse_step", 1) > 0
