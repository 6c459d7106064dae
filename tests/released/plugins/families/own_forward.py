"""Two families that write their own `forward`, with only the names of release 10f9f19."""

from torch import nn

from polyrail import ops
from polyrail.models.parts import (
    Block,
    Decoder,
    Dialect,
    Embedding,
    Llama,
    Mlp,
    Norm,
    Scale,
    SelfAttention,
    WeightNames,
    hookimpl,
)

PROJECTIONS = {
    "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
    "blocks.{}.attention.out": "h.{}.attn.c_proj",
    "blocks.{}.mlp.up": "h.{}.mlp.c_fc",
    "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
}


class FromScratch(Decoder):
    """GPT-2. Its layers outside the blocks have names that the engine cannot know."""

    dialect = Dialect(defaults={"tie_word_embeddings": True})
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "wte",
            "where": "wpe",
            "blocks.{}.attention_norm": "h.{}.ln_1",
            "blocks.{}.mlp_norm": "h.{}.ln_2",
            **PROJECTIONS,
            "last": "ln_f",
            "head": "lm_head",
        },
        transposed=tuple(PROJECTIONS),
    )

    def __init__(self, config):
        width, heads = config.size("n_embd"), config.size("n_head")
        super().__init__(config, width)
        eps, head_dim = config.number("layer_norm_epsilon"), width // heads
        op = ops.Attention(heads=heads, kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5)
        activation = ops.Activation(kind=config.activation("activation_function", "gelu_new"))
        self.context_length = config.size("n_positions")
        self.where = Embedding(self.context_length, width)
        self.blocks = nn.ModuleList(
            Block(
                Norm("layer", width, eps),
                SelfAttention(width, op, True, True),
                Norm("layer", width, eps),
                Mlp(width, 4 * width, activation, True),
            )
            for _ in range(config.size("n_layer"))
        )
        self.last = Norm("layer", width, eps)

    def forward(self, batch):
        x, residual = self.embed(batch.ids), self.where(batch.positions)
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        return self.last.of(x, residual)


class FromLlama(Llama):
    """Granite with one multiplier, which only this `forward` applies."""

    def __init__(self, config):
        super().__init__(config)
        self.multiplier = Scale(config.positive("embedding_multiplier"))

    def forward(self, batch):
        x, residual = self.multiplier(self.embed(batch.ids)), None
        angles = self.rotary(batch)
        for block in self.blocks:
            x, residual = block(x, residual, batch, angles)
        return self.norm.of(x, residual)


@hookimpl
def polyrail_families():
    return {"from_scratch": FromScratch, "from_llama": FromLlama}
