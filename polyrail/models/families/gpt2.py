from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockState, Decoder
from polyrail.models.layers.basic import Embedding, Norm
from polyrail.models.layers.blocks import Block, Mlp, SelfAttention, plain_attention
from polyrail.models.weight_names import WeightNames

PROJECTIONS = {
    "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention.out": "h.{}.attn.c_proj",
    "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
    "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
}


class Gpt2(Decoder):
    dialect = ConfigSchema(
        defaults={"tie_word_embeddings": True}, fixed={"add_cross_attention": False}
    )
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "wte",
            "positions": "wpe",
            "blocks.{}.attention_norm": "h.{}.ln_1",
            "blocks.{}.mlp_norm": "h.{}.ln_2",
            **PROJECTIONS,
            "norm": "ln_f",
            "head": "lm_head",
        },
        transposed=tuple(PROJECTIONS),
        ignored=("*.attn.bias", "*.attn.masked_bias"),
    )

    def __init__(self, config: Config) -> None:
        width = config.size("n_embd")
        super().__init__(config, width)
        self.context_length = config.size("n_positions")
        attention = plain_attention(width, config.divisor("n_head", width))
        eps = config.number("layer_norm_epsilon", 1e-5)
        activation = ops.Activation(kind=config.activation("activation_function", "gelu_new"))

        def block(index: int) -> Block:
            scale = attention.scale if config.flag("scale_attn_weights", True) else 1.0
            if config.flag("scale_attn_by_inverse_layer_idx"):
                scale /= index + 1
            return Block(
                Norm("layer", width, eps),
                SelfAttention(width, replace(attention, scale=scale), qkv_bias=True, out_bias=True),
                Norm("layer", width, eps),
                Mlp(width, config.size("n_inner", 4 * width), activation, bias=True),
            )

        self.positions = Embedding(self.context_length, width)
        self.blocks = nn.ModuleList(map(block, range(config.size("n_layer"))))
        self.norm = Norm("layer", width, eps)

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        # The positions go in as the residual, so the first norm adds them.
        return embedded, self.positions(batch.positions)
