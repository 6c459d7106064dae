from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.blocks import Block, Mlp, SelfAttention
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder, WeightNames
from polyrail.models.layers import Embedding, Norm

PROJECTIONS = {
    "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention.out": "h.{}.attn.c_proj",
    "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
    "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
}


class Gpt2(Decoder):
    tied_by_default = True
    names = WeightNames(
        prefix="transformer.",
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
        ignored=(".attn.bias", ".attn.masked_bias"),
    )

    def __init__(self, config: Config) -> None:
        width, heads = config.size("n_embd"), config.size("n_head")
        super().__init__(config, width)
        self.context_length = config.size("n_positions")
        if width % heads:
            raise config.complaint("n_head", f"a divisor of the width, {width}")
        head_dim, inner = width // heads, config.size("n_inner", 4 * width)
        eps = config.number("layer_norm_epsilon", 1e-5)
        activation = ops.Activation(kind=config.activation("activation_function", "gelu_new"))

        def block(index: int) -> Block:
            scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
            if config.flag("scale_attn_by_inverse_layer_idx", False):
                scale /= index + 1
            attention = ops.Attention(heads=heads, kv_heads=heads, head_dim=head_dim, scale=scale)
            return Block(
                Norm("layer", width, eps),
                SelfAttention(width, attention, qkv_bias=True, out_bias=True),
                Norm("layer", width, eps),
                Mlp(width, inner, activation, bias=True),
            )

        self.positions = Embedding(self.context_length, width)
        self.blocks = nn.ModuleList(map(block, range(config.size("n_layer"))))
        self.norm = Norm("layer", width, eps)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.embed(batch.ids), self.positions(batch.positions)
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        return self.norm.forward(x, residual)[0]
