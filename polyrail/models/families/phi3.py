from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama
from polyrail.models.layers.rope import Rotary, partial_rope, rope_section


class Phi3(Llama):
    """Llama with fused weights and LongRoPE."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        }
    )
    names = Llama.names.but(
        layers={
            "blocks.{}.attention.qkv": "layers.{}.self_attn.qkv_proj",
            "blocks.{}.mlp.up": "layers.{}.mlp.gate_up_proj",
        }
    )

    def make_rope(self, config: Config) -> ops.Rope:
        return partial_rope(config, self.head_dim, 1)

    def make_rotary(self, config: Config) -> Rotary:
        original = config.size("original_max_position_embeddings")
        rope = rope_section(config).changed(original_max_position_embeddings=original)
        # The first checkpoints had these two names for it.
        if rope.values.get("rope_type", rope.values.get("type")) in ("su", "yarn"):
            rope = rope.changed(rope_type="longrope")
        return Rotary(rope, self.rope.rotary_dim, config.size("max_position_embeddings"))

    def window(self, config: Config, index: int) -> int | None:
        return config.size("sliding_window") if "sliding_window" in config.values else None
