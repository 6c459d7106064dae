from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import Llama, slides
from polyrail.models.layers.blocks import SelfAttention


class Qwen2(Llama):
    """Llama with biased queries, keys and values, and an optional window in the later blocks."""

    dialect = ConfigSchema(defaults={"max_position_embeddings": 32768, "sliding_window": 4096})

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # The 1M models' dual chunk attention is plain attention up to these lengths.
        if (chunks := config.section("dual_chunk_attention_config")).values:
            chunk = chunks.size("chunk_size")
            original = chunks.size("original_max_position_embeddings", chunk)
            self.context_length = min(self.context_length, chunk, original)

    def window(self, config: Config, index: int) -> int | None:
        if not (config.flag("use_sliding_window") and "sliding_window" in config.values):
            return None
        is_late = index >= config.number("max_window_layers", 28)
        return config.size("sliding_window") if slides(config, index, is_late) else None

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return SelfAttention(self.width, op, qkv_bias=True, out_bias=False)
