from dataclasses import replace

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides


class SmolLm3(Llama):
    """Llama with no RoPE in some blocks."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        }
    )

    def attention_op(self, config: Config, index: int) -> ops.Attention:
        op = super().attention_op(config, index)
        return op if _has_rope(config, index) else replace(op, rope=None)

    def window(self, config: Config, index: int) -> int | None:
        is_on = config.flag("use_sliding_window") and "sliding_window" in config.values
        if is_on and slides(config, index, otherwise=not _has_rope(config, index)):
            return config.size("sliding_window")
        return None


def _has_rope(config: Config, index: int) -> bool:
    interval = config.size("no_rope_layer_interval", 4)
    usual = [(at + 1) % interval > 0 for at in range(config.size("num_hidden_layers"))]
    # Despite the list's name, a 1 means that the layer has RoPE.
    return config.for_each_layer("no_rope_layers", {0: False, 1: True}, usual)[index]
