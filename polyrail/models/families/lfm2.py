import math

from torch import nn

from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import IS_RECURRENT, Llama
from polyrail.models.families.qwen3 import NORMED_ATTENTION
from polyrail.models.layers.blocks import Mlp, NormedAttention
from polyrail.models.layers.recurrent import ShortConv
from polyrail.models.weight_names import Stacked


class Lfm2(Llama):
    """A short convolution in most blocks, and attention with QK-norm in the others."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 128000,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "block_ffn_dim_multiplier": 1,
        },
        spellings={
            "rms_norm_eps": ("norm_eps",),
            "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
            "intermediate_size": ("block_ff_dim", "intermediate_size"),
        },
    )
    names = Llama.names.but(
        layers={
            **NORMED_ATTENTION,
            **{
                f"blocks.{{}}.attention.{x}_norm": f"layers.{{}}.self_attn.{x}_layernorm"
                for x in "qk"
            },
            **{
                f"blocks.{{}}.attention.{x}": f"layers.{{}}.conv.{x}"
                for x in ("in_proj", "conv", "out_proj")
            },
            "blocks.{}.attention.out": "layers.{}.self_attn.out_proj",
            "blocks.{}.attention_norm": "layers.{}.operator_norm",
            "blocks.{}.mlp_norm": "layers.{}.ffn_norm",
            "blocks.{}.mlp.up": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
            "blocks.{}.mlp.down": "layers.{}.feed_forward.w2",
            "norm": "embedding_norm",
        },
        stacked={"blocks.{}.attention.conv.weight": Stacked(1)},
    )

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        layers = range(config.size("num_hidden_layers"))
        if not isinstance(attending := config.values.get("full_attn_idxs", list(layers)), list):
            raise config.complaint("full_attn_idxs", "a list of layer numbers")
        usual = [at not in attending for at in layers]
        if config.for_each_layer("layer_types", IS_RECURRENT, usual)[index]:
            return ShortConv(self.width, config.size("conv_L_cache", 3), config.flag("conv_bias"))
        return NormedAttention(self.width, self.attention_op(config, index), False, self.eps)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        inner = config.size("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            inner = 2 * inner // 3
            if "block_ffn_dim_multiplier" in config.values:
                unit = config.size("block_multiple_of", 256)
                inner = (
                    math.ceil(int(config.positive("block_ffn_dim_multiplier") * inner) / unit)
                    * unit
                )
        return Mlp(self.width, inner, self.gate, bias=False)
