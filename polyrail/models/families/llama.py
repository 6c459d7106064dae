from torch import nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Annotations, BlockArguments, Decoder
from polyrail.models.layers.basic import Norm
from polyrail.models.layers.blocks import Block, Mlp, SelfAttention
from polyrail.models.layers.rope import Rotary, rope_section
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.models.weight_names import WeightNames


class Llama(Decoder):
    """Llama, and the base class of its many relatives, which each override a method or two."""

    dialect = ConfigSchema(defaults={"max_position_embeddings": 2048})
    names = WeightNames(
        prefixes=("model.",),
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
        ignored=("*.inv_freq",),
    )

    def __init__(self, config: Config) -> None:
        self.width, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        super().__init__(config, self.width)
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.gate = ops.Activation(kind=config.activation("hidden_act", "silu"), gated=True)
        self.head_dim = config.size("head_dim", self.width // self.heads)
        self.rope = self.make_rope(config)
        if self.rope.rotary_dim % 2:
            raise config.complaint("head_dim", "even in the part that RoPE turns")
        self.rotary = self.make_rotary(config)
        self.context_length = self.rotary.context_length
        depth = config.size("num_hidden_layers")
        self.blocks = nn.ModuleList(self.make_block(config, index) for index in range(depth))
        self.norm = self.make_norm()

    def make_rope(self, config: Config) -> ops.Rope:
        rope_section(config).require("partial_rotary_factor", 1)
        return ops.Rope(head_dim=self.head_dim, rotary_dim=self.head_dim)

    def make_rotary(self, config: Config) -> Rotary:
        context = config.size("max_position_embeddings")
        return Rotary(rope_section(config), self.rope.rotary_dim, context)

    def make_norm(self) -> Norm:
        return Norm("rms", self.width, self.eps)

    def make_block(self, config: Config, index: int) -> Block:
        attention, mlp = self.make_mixer(config, index), self.make_mlp(config, index)
        return Block(self.make_norm(), attention, self.make_norm(), mlp)

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        """The branch of a block that mixes tokens: attention, or in a hybrid a recurrent layer."""
        return self.make_attention(config, self.attention_op(config, index))

    def attention_op(self, config: Config, index: int) -> ops.Attention:
        return ops.Attention(
            heads=self.heads,
            kv_heads=config.divisor("num_key_value_heads", self.heads, default=self.heads),
            head_dim=self.head_dim,
            scale=self.head_dim**-0.5,
            window=self.window(config, index),
            rope=self.rope,
        )

    def window(self, config: Config, index: int) -> int | None:
        return None

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        bias = config.flag("attention_bias")
        return SelfAttention(self.width, op, qkv_bias=bias, out_bias=bias)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        return Mlp(self.width, config.size("intermediate_size"), self.gate, config.flag("mlp_bias"))

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        return self.rotary.inputs(ids)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        return [(batch, self.rotary(batch))] * len(self.blocks)


IS_RECURRENT = {
    **dict.fromkeys(("linear_attention", "mamba", "conv"), True),
    **dict.fromkeys(("full_attention", "attention"), False),
}
"""The meanings of a hybrid's `layer_types`, in their newer and older spellings."""


def slides(config: Config, index: int, otherwise: bool) -> bool:
    """Whether a block has a sliding window. Newer configs list that, and older ones imply it."""
    match config.values.get("layer_types"):
        case None:
            return otherwise
        case list(kinds) if kinds[index : index + 1] in (["full_attention"], ["sliding_attention"]):
            return bool(kinds[index] == "sliding_attention")
    raise config.complaint("layer_types", "full_attention or sliding_attention for each layer")
