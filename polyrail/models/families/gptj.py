from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.errors import ModelError
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockArguments, Decoder
from polyrail.models.layers.basic import Add, Norm
from polyrail.models.layers.blocks import Mlp, SelfAttention, plain_attention
from polyrail.models.layers.rope import Rotary
from polyrail.models.weight_names import Regrouped, WeightNames

CODEGEN_SHARDS = 4
"""CodeGen was trained on four cores, and its fused QKV rows are still stored core by core."""
CODEGEN2_KEYS = ("auto_map", "head_dim")


class ParallelBlock(nn.Module):
    """Attention and the MLP read the same normalised input."""

    def __init__(self, norm: Norm, attention: SelfAttention, mlp: Mlp) -> None:
        super().__init__()
        self.norm, self.attention, self.mlp, self.add = norm, attention, mlp, Add()

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, angles: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.norm(x, residual)
        return self.add(self.attention(x, batch, angles), self.mlp(x)), stream


class GptJ(Decoder):
    dialect = ConfigSchema(defaults={"rotary_dim": 64}, fixed={"rope_scaling": None})
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "wte",
            "blocks.{}.norm": "h.{}.ln_1",
            "blocks.{}.attention.qkv": tuple(f"h.{{}}.attn.{x}_proj" for x in "qkv"),
            "blocks.{}.attention.out": "h.{}.attn.out_proj",
            "blocks.{}.mlp.up": "h.{}.mlp.fc_in",
            "blocks.{}.mlp.down": "h.{}.mlp.fc_out",
            "norm": "ln_f",
            "head": "lm_head",
        },
        ignored=("*.attn.bias", "*.attn.masked_bias", "*.attn.causal_mask"),
    )

    def __init__(self, config: Config) -> None:
        width = config.size("n_embd")
        super().__init__(config, width, head_bias=True)
        self.context_length = config.size("n_positions", 2048)
        attention = plain_attention(width, config.divisor("n_head", width))
        rotary_dim = config.size("rotary_dim")
        if rotary_dim % 2 or rotary_dim > attention.head_dim:
            raise config.complaint("rotary_dim", f"even, and at most {attention.head_dim}")
        rope = ops.Rope(head_dim=attention.head_dim, rotary_dim=rotary_dim, interleaved=True)
        eps = config.number("layer_norm_epsilon", 1e-5)
        activation = ops.Activation(kind=config.activation("activation_function", "gelu_new"))

        self.rotary = Rotary(Config({}), rotary_dim, self.context_length)
        self.blocks = nn.ModuleList(
            ParallelBlock(
                Norm("layer", width, eps),
                SelfAttention(width, replace(attention, rope=rope), qkv_bias=False, out_bias=False),
                Mlp(width, config.size("n_inner", 4 * width), activation, bias=True),
            )
            for _ in range(config.size("n_layer"))
        )
        self.norm = Norm("layer", width, eps)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        return [(batch, self.rotary(batch))] * len(self.blocks)


class CodeGen(GptJ):
    names = GptJ.names.but(
        layers={"blocks.{}.attention.qkv": "h.{}.attn.qkv_proj"},
        converted={"blocks.{}.attention.qkv": Regrouped(CODEGEN_SHARDS, "qvk")},
    )

    def __init__(self, config: Config) -> None:
        if config.size("n_head") % CODEGEN_SHARDS:
            raise config.complaint("n_head", f"a multiple of {CODEGEN_SHARDS}")
        if key := next((key for key in CODEGEN2_KEYS if key in config.values), None):
            raise ModelError(
                f"{config.source}: {key} marks CodeGen2, whose own code orders some sizes' weights "
                "differently. Polyrail does not run it. Use the first CodeGen."
            )
        super().__init__(config)
