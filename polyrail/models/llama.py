from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.blocks import Block, Mlp, SelfAttention
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder, WeightNames
from polyrail.models.layers import Norm, RopeAngles
from polyrail.models.rope import rope_frequencies


class Llama(Decoder):
    tied_by_default = False
    default_context = 2048
    names = WeightNames(
        prefix="model.",
        layers={
            "embedding": "embed_tokens",
            "blocks.{}.attention_norm": "layers.{}.input_layernorm",
            "blocks.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{x}_proj" for x in "qkv"),
            "blocks.{}.attention.out": "layers.{}.self_attn.o_proj",
            "blocks.{}.mlp_norm": "layers.{}.post_attention_layernorm",
            "blocks.{}.mlp.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
            "blocks.{}.mlp.down": "layers.{}.mlp.down_proj",
            "norm": "norm",
            "head": "lm_head",
        },
        ignored=("rotary_emb.inv_freq",),
    )

    def __init__(self, config: Config) -> None:
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        super().__init__(config, width)
        self.context_length = config.size("max_position_embeddings", self.default_context)
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.complaint("num_key_value_heads", f"a divisor of the {heads} heads")
        head_dim = config.size("head_dim", width // heads)
        eps = config.number("rms_norm_eps", 1e-6)
        gate = ops.Activation(kind=config.activation("hidden_act", "silu"), gated=True)
        qkv_bias, out_bias, mlp_bias = self.biases(config)

        def block(index: int) -> Block:
            attention = ops.Attention(
                heads=heads,
                kv_heads=kv_heads,
                head_dim=head_dim,
                scale=head_dim**-0.5,
                window=self.window(config, index),
                rope=ops.Rope(head_dim=head_dim, rotary_dim=head_dim),
            )
            return Block(
                Norm("rms", width, eps),
                SelfAttention(width, attention, qkv_bias, out_bias),
                Norm("rms", width, eps),
                Mlp(width, config.size("intermediate_size"), gate, mlp_bias),
            )

        self.angles = RopeAngles(rope_frequencies(config, head_dim))
        self.blocks = nn.ModuleList(map(block, range(config.size("num_hidden_layers"))))
        self.norm = Norm("rms", width, eps)

    def biases(self, config: Config) -> tuple[bool, bool, bool]:
        """Whether attention's input, attention's output and the MLP have them."""
        attention = config.flag("attention_bias", False)
        return attention, attention, config.flag("mlp_bias", False)

    def window(self, config: Config, block: int) -> int | None:
        return None

    def forward(self, batch: Batch) -> Tensor:
        x, residual = self.embed(batch.ids), None
        angles = self.angles(batch.positions)
        for block in self.blocks:
            x, residual = block(x, residual, batch, angles)
        return self.norm.forward(x, residual)[0]
