from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockState, Decoder
from polyrail.models.layers.basic import Add, Embedding, Linear, Norm
from polyrail.models.layers.blocks import Block, Mlp, PostNormBlock, SelfAttention, plain_attention
from polyrail.models.weight_names import WeightNames

EPS = 1e-5


class Opt(Decoder):
    """The 350m model is post-norm, and projects to and from a narrower embedding."""

    dialect = ConfigSchema(
        defaults={"tie_word_embeddings": True},
        fixed={"layer_norm_elementwise_affine": True, "_remove_final_layer_norm": False},
    )
    names = WeightNames(
        prefixes=("model.", "decoder."),
        layers={
            "embedding": "embed_tokens",
            "widen": "project_in",
            "positions": "embed_positions",
            "blocks.{}.attention_norm": "layers.{}.self_attn_layer_norm",
            "blocks.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"),
            "blocks.{}.attention.out": "layers.{}.self_attn.out_proj",
            "blocks.{}.mlp_norm": "layers.{}.final_layer_norm",
            "blocks.{}.mlp.up": "layers.{}.fc1",
            "blocks.{}.mlp.down": "layers.{}.fc2",
            "norm": "final_layer_norm",
            "narrow": "project_out",
            "head": "lm_head",
        },
        ignored=("version",),
    )

    def __init__(self, config: Config) -> None:
        width = config.size("hidden_size")
        outer = config.size("word_embed_proj_dim", width)
        super().__init__(config, outer)
        self.context_length = config.size("max_position_embeddings", 2048)
        attention = plain_attention(width, config.divisor("num_attention_heads", width))
        activation = ops.Activation(kind=config.activation("activation_function", "relu"))
        pre_norm, bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)

        self.widen = nn.Identity() if outer == width else Linear(outer, [width], bias=False)
        self.positions, self.add = Embedding(self.context_length, width, offset=2), Add()
        self.blocks = nn.ModuleList(
            (Block if pre_norm else PostNormBlock)(
                Norm("layer", width, EPS),
                SelfAttention(width, attention, bias, bias),
                Norm("layer", width, EPS),
                Mlp(width, config.size("ffn_dim"), activation, bias),
            )
            for _ in range(config.size("num_hidden_layers"))
        )
        self.norm = Norm("layer", width, EPS) if pre_norm else None
        self.narrow = nn.Identity() if outer == width else Linear(width, [outer], bias=False)

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        return self.add(self.widen(embedded), self.positions(batch.positions)), None

    def output_from_last_block(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.narrow.forward(super().output_from_last_block(x, residual))
