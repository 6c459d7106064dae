from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama
from polyrail.models.layers.blocks import Block, SandwichBlock, SelfAttention
from polyrail.models.layers.rope import partial_rope


class Glm(Llama):
    """Llama with interleaved RoPE, which covers only the first part of each head."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rms_norm_eps": 1.5625e-7,
            "attention_bias": True,
        }
    )
    names = Llama.names.but(layers={"blocks.{}.mlp.up": "layers.{}.mlp.gate_up_proj"})

    def make_rope(self, config: Config) -> ops.Rope:
        return partial_rope(config, self.head_dim, 0.5, interleaved=True)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return SelfAttention(self.width, op, config.flag("attention_bias"), out_bias=False)


class Glm4(Glm):
    names = Glm.names.but(
        layers={
            "blocks.{}.attention_out_norm": "layers.{}.post_self_attn_layernorm",
            "blocks.{}.mlp_out_norm": "layers.{}.post_mlp_layernorm",
        }
    )

    def make_block(self, config: Config, index: int) -> Block:
        return SandwichBlock(super().make_block(config, index), self.make_norm(), self.make_norm())
