from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockState, Decoder
from polyrail.models.layers.basic import Norm
from polyrail.models.layers.blocks import Block, Mlp, SelfAttention, alibi_slopes, plain_attention
from polyrail.models.weight_names import Regrouped, WeightNames


class Bloom(Decoder):
    dialect = ConfigSchema(
        defaults={"tie_word_embeddings": True},
        spellings={
            "hidden_size": ("n_embed", "hidden_size"),
            "n_head": ("num_attention_heads", "n_head"),
            "n_layer": ("num_hidden_layers", "n_layer"),
        },
        fixed={"apply_residual_connection_post_layernorm": False},
    )
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "word_embeddings",
            "embedding_norm": "word_embeddings_layernorm",
            "blocks.{}.attention_norm": "h.{}.input_layernorm",
            "blocks.{}.attention.qkv": "h.{}.self_attention.query_key_value",
            "blocks.{}.attention.out": "h.{}.self_attention.dense",
            "blocks.{}.mlp_norm": "h.{}.post_attention_layernorm",
            "blocks.{}.mlp.up": "h.{}.mlp.dense_h_to_4h",
            "blocks.{}.mlp.down": "h.{}.mlp.dense_4h_to_h",
            "norm": "ln_f",
            "head": "lm_head",
        },
    )
    extrapolates = True

    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        super().__init__(config, width)
        self.context_length = config.size("seq_length", 2048)
        heads = config.divisor("n_head", width)
        self.names = self.names.but(converted={"blocks.{}.attention.qkv": Regrouped(heads)})
        attention = replace(plain_attention(width, heads), alibi_slopes=alibi_slopes(heads))
        eps = config.number("layer_norm_epsilon", 1e-5)

        self.embedding_norm = Norm("layer", width, eps)
        self.blocks = nn.ModuleList(
            Block(
                Norm("layer", width, eps),
                SelfAttention(width, attention, qkv_bias=True, out_bias=True),
                Norm("layer", width, eps),
                Mlp(width, 4 * width, ops.Activation(kind="gelu_tanh"), bias=True),
            )
            for _ in range(config.size("n_layer"))
        )
        self.norm = Norm("layer", width, eps)

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        return self.embedding_norm.of(embedded), None
