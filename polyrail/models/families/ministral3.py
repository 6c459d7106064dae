import math
from dataclasses import replace

import torch
from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Annotations
from polyrail.models.families.mistral import Mistral
from polyrail.models.layers.blocks import ScaledQueryAttention
from polyrail.models.layers.rope import rope_section
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature


class Ministral3(Mistral):
    """Mistral with queries that grow each time the position passes the original context."""

    dialect = Mistral.dialect | ConfigSchema(
        defaults={
            "max_position_embeddings": 262144,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        }
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        rope = rope_section(config)
        beta, original = (
            rope.number("llama_4_scaling_beta"),
            rope.size("original_max_position_embeddings"),
        )
        self._query_scale = TokenFeature(
            torch.float32, lambda at: 1 + beta * math.log1p(at // original)
        )

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return ScaledQueryAttention(self.width, op, qkv_bias=False)

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        inputs = super().layout(ids, annotations)
        return replace(inputs, marks={**inputs.marks, "query_scale": self._query_scale})
