from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama
from polyrail.models.layers.blocks import SelfAttention
from polyrail.models.weight_names import Regrouped


class InternLm2(Llama):
    """Llama under other names. It stores each KV head right after its query heads."""

    dialect = Llama.dialect | ConfigSchema(
        defaults={"attention_bias": True}, spellings={"attention_bias": ("bias",)}
    )
    names = Llama.names.but(
        layers={
            "embedding": "tok_embeddings",
            "blocks.{}.attention_norm": "layers.{}.attention_norm",
            "blocks.{}.attention.qkv": "layers.{}.attention.wqkv",
            "blocks.{}.attention.out": "layers.{}.attention.wo",
            "blocks.{}.mlp_norm": "layers.{}.ffn_norm",
            "blocks.{}.mlp.up": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
            "blocks.{}.mlp.down": "layers.{}.feed_forward.w2",
            "head": "output",
        },
        unprefixed=("output.",),
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        op = self.attention_op(config, 0)
        sizes = op.heads // op.kv_heads * op.head_dim, op.head_dim, op.head_dim
        self.names = self.names.but(
            converted={"blocks.{}.attention.qkv": Regrouped(op.kv_heads, sizes=sizes)}
        )


class InternLm3(Llama):
    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
        },
        spellings={
            "attention_bias": ("qkv_bias", "attention_bias"),
            "mlp_bias": ("bias", "mlp_bias"),
        },
    )

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return SelfAttention(self.width, op, config.flag("attention_bias"), config.flag("mlp_bias"))
