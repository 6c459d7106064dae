from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides
from polyrail.models.layers.basic import Scale
from polyrail.models.layers.blocks import Block, SandwichBlock
from polyrail.models.weight_names import WeightNames


def with_norms_around_one(names: WeightNames) -> WeightNames:
    """Gemma's checkpoints store each norm's weight minus 1."""
    norms = [layer for layer in names.layers if layer.endswith("norm")]
    return names.but(converted=dict.fromkeys(norms, lambda weight: weight.float() + 1))


class Gemma(Llama):
    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 8192,
            "num_key_value_heads": 16,
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
        },
        spellings={"hidden_act": ("hidden_activation", "hidden_act")},
        fixed={"use_bidirectional_attention": False},
    )
    names = with_norms_around_one(Llama.names)

    def __init__(self, config: Config) -> None:
        # The first Gemma's config says "gelu", but it was trained with the tanh approximation.
        if config.values.get("hidden_act") == "gelu" and "hidden_activation" not in config.values:
            config = config.changed(hidden_act="gelu_pytorch_tanh")
        super().__init__(config)
        self.embedding_scale = Scale(self.width**0.5)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding_scale.forward(super().embed(ids))


class Gemma2(Gemma):
    """Adds norms after each branch, soft caps, and a window in most or half of the blocks."""

    dialect = Gemma.dialect | ConfigSchema(
        defaults={
            "num_key_value_heads": 4,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50,
            "final_logit_softcapping": 30,
        }
    )
    names = with_norms_around_one(
        Gemma.names.but(
            layers={
                "blocks.{}.attention_out_norm": "layers.{}.post_attention_layernorm",
                "blocks.{}.mlp_norm": "layers.{}.pre_feedforward_layernorm",
                "blocks.{}.mlp_out_norm": "layers.{}.post_feedforward_layernorm",
            }
        )
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.cap = Scale(soft_cap=config.number("final_logit_softcapping", 0) or None)

    def make_block(self, config: Config, index: int) -> Block:
        return SandwichBlock(super().make_block(config, index), self.make_norm(), self.make_norm())

    def window(self, config: Config, index: int) -> int | None:
        is_local = bool((index + 1) % config.size("sliding_window_pattern"))
        return config.size("sliding_window") if slides(config, index, is_local) else None

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return super().make_attention(config, self.scaled(config, op))

    def scaled(self, config: Config, op: ops.Attention) -> ops.Attention:
        scale = config.positive("query_pre_attn_scalar") ** -0.5
        return replace(op, scale=scale, soft_cap=config.number("attn_logit_softcapping", 0) or None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.cap.forward(super().logits(hidden))
