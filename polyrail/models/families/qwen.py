"""The first Qwen, which was published with its own code."""

import math

import torch
from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Annotations
from polyrail.models.families.llama import Llama
from polyrail.models.layers.blocks import Mlp, ScaledQueryAttention
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature
from polyrail.models.weight_names import WeightNames


class Qwen(Llama):
    dialect = ConfigSchema(
        spellings={
            "hidden_size": ("hidden_size", "n_embd"),
            "num_attention_heads": ("num_attention_heads", "n_head"),
            "num_hidden_layers": ("num_hidden_layers", "n_layer"),
            "max_position_embeddings": ("max_position_embeddings", "n_positions"),
            "intermediate_size": ("intermediate_size", "ffn_hidden_size"),
            "head_dim": ("kv_channels",),
            "rms_norm_eps": ("layer_norm_epsilon",),
            "rope_theta": ("rotary_emb_base",),
        },
        fixed={
            "no_bias": True,
            "rotary_pct": 1,
            "scale_attn_weights": True,
            "apply_residual_connection_post_layernorm": False,
            "rope_scaling": None,
            "visual": None,
        },
    )
    names = WeightNames(
        prefixes=("transformer.",),
        layers={
            "embedding": "wte",
            "blocks.{}.attention_norm": "h.{}.ln_1",
            "blocks.{}.attention.qkv": "h.{}.attn.c_attn",
            "blocks.{}.attention.out": "h.{}.attn.c_proj",
            "blocks.{}.mlp_norm": "h.{}.ln_2",
            "blocks.{}.mlp.up": ("h.{}.mlp.w2", "h.{}.mlp.w1"),
            "blocks.{}.mlp.down": "h.{}.mlp.c_proj",
            "norm": "ln_f",
            "head": "lm_head",
        },
        ignored=("*.inv_freq",),
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.trained_length = max(2, config.size("seq_length"))
        self.uses_ntk = config.flag("use_dynamic_ntk", True)
        self.uses_logn = config.flag("use_logn_attn", True)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        return ScaledQueryAttention(self.width, op, qkv_bias=True)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        # The config's size is that of the gate and the up projection together.
        return Mlp(self.width, config.size("intermediate_size") // 2, self.gate, bias=False)

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        trained, features = self.trained_length, {}
        if self.uses_ntk:
            # The factor is 1, 3, 7, ... as the prompt's length doubles, and the output keeps it.
            stretch = (2 << ((len(ids) - 1) // trained).bit_length()) - 1
            features["stretch"] = TokenFeature(torch.float32, lambda at: stretch)
        if self.uses_logn:
            features["query_scale"] = TokenFeature(
                torch.float32, lambda at: max(1, math.log(at + 1, trained))
            )
        return PromptInputs(ids, marks=features)
