from torch import nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockArguments
from polyrail.models.families.gemma import Gemma2, with_norms_around_one
from polyrail.models.families.qwen3 import NORMED_ATTENTION
from polyrail.models.layers.blocks import NormedAttention
from polyrail.models.layers.rope import Rotary, rope_section


class Gemma3(Gemma2):
    """Normalises queries and keys instead of capping. Blocks with a window have their own RoPE."""

    dialect = Gemma2.dialect | ConfigSchema(
        defaults={
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        fixed={"attn_logit_softcapping": None},
    )
    names = with_norms_around_one(Gemma2.names.but(layers=NORMED_ATTENTION))

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Its configs state the context after RoPE scaling, so the factor is not applied again.
        self.context_length = config.size("max_position_embeddings")
        local = config.changed(
            rope_scaling=None, rope_theta=config.positive("rope_local_base_freq")
        )
        self.local_rotary = self._rotary(local, "sliding_attention")
        self.is_local = [bool(self.window(config, index)) for index in range(len(self.blocks))]

    def make_rotary(self, config: Config) -> Rotary:
        return self._rotary(config, "full_attention")

    def _rotary(self, config: Config, kind: str) -> Rotary:
        by_kind = config.section("rope_parameters")
        # transformers 5.0 saves these two beside the sections, where they mean nothing.
        unused = [("rope_theta", None), ("rope_type", "default")]
        keys = {key for key, value in by_kind.values.items() if (key, value) not in unused}
        if keys - {"full_attention", "sliding_attention"}:
            raise config.complaint("rope_parameters", "by full_attention and sliding_attention")
        own = by_kind.section(kind)
        rope = rope_section(config.changed(rope_parameters=own.values))
        if "dynamic" in (rope.values.get("rope_type"), rope.values.get("type")):
            raise rope.complaint("rope_type", "default, linear, llama3 or yarn in this family")
        return Rotary(rope, self.head_dim, config.size("max_position_embeddings"))

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        bias = config.flag("attention_bias")
        return NormedAttention(self.width, self.scaled(config, op), bias, self.eps)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        local_angles, global_angles = self.local_rotary(batch), self.rotary(batch)
        return [(batch, local_angles if is_local else global_angles) for is_local in self.is_local]


class Gemma3WithoutVision(Gemma3):
    """The language model of a checkpoint that also has a vision tower."""

    dialect = ConfigSchema(defaults={"tie_word_embeddings": True})
    names = Gemma3.names.but(
        prefixes=("model.", "language_model.", "model."),
        module_prefix="model.language_model.",
        ignored=("vision_tower.*", "multi_modal_projector.*"),
    )

    def __init__(self, config: Config) -> None:
        text = config.section("text_config").read_in(Gemma3.dialect)
        super().__init__(text.changed(tie_word_embeddings=config.flag("tie_word_embeddings")))
