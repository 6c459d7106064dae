"""DeepSeek-V2 and V3, and the GLM mixtures that follow V3's design."""

from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Decoder
from polyrail.models.families.llama import Llama
from polyrail.models.families.mixtures import (
    expert_groups,
    router_op,
    sigmoid_router,
    with_routed_experts,
)
from polyrail.models.families.mtp import MtpHead
from polyrail.models.families.qwen3 import NORMED_ATTENTION
from polyrail.models.layers.blocks import Mlp, NormedAttention, SelfAttention
from polyrail.models.layers.latent import LatentAttention
from polyrail.models.layers.rope import partial_rope, rope_section, yarn_score_factor
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for

LATENT_ATTENTION = {
    "blocks.{}.attention.q_down": "layers.{}.self_attn.q_a_proj",
    "blocks.{}.attention.q_norm": "layers.{}.self_attn.q_a_layernorm",
    "blocks.{}.attention.q": "layers.{}.self_attn.q_b_proj",
    "blocks.{}.attention.kv_down": "layers.{}.self_attn.kv_a_proj_with_mqa",
    "blocks.{}.attention.kv_norm": "layers.{}.self_attn.kv_a_layernorm",
    "blocks.{}.attention.kv_up": "layers.{}.self_attn.kv_b_proj",
}


class DeepseekMixture(Llama):
    """A few dense blocks, then routed and shared experts. MTP heads follow as further layers."""

    dialect = ConfigSchema(
        defaults={"n_shared_experts": 1, "num_nextn_predict_layers": 1},
        spellings={
            "n_routed_experts": ("n_routed_experts", "num_local_experts", "num_experts"),
            "num_nextn_predict_layers": ("num_nextn_predict_layers", "num_mtp_layers"),
        },
        fixed={"moe_layer_freq": 1},
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config, depth = config, len(self.blocks)
        self._mtp_layers = range(depth, depth + config.count("num_nextn_predict_layers", 0))
        ignored = *self.names.ignored, *(f"layers.{index}.*" for index in self._mtp_layers)
        self.names = with_routed_experts(self.names, config, "n_routed_experts").but(
            ignored=ignored
        )

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        usual = [at >= config.count("first_k_dense_replace") for at in range(index + 1)]
        depth, kinds = config.size("num_hidden_layers"), {"dense": False, "sparse": True}
        is_sparse = config.for_each_layer("mlp_layer_types", kinds, usual[:depth]) + usual[depth:]
        if not is_sparse[index]:
            return super().make_mlp(config, index)
        router, inner = self.make_router(config), config.size("moe_intermediate_size")
        shared_inner = inner * config.count("n_shared_experts", 0)
        bias = config.flag("mlp_bias")
        shared = Mlp(self.width, shared_inner, self.gate, bias) if shared_inner else None
        return RoutedMoE(router, experts_for(router, inner, self.gate), shared)

    def make_router(self, config: Config) -> Router:
        config.require("scoring_func", "sigmoid")
        return sigmoid_router(config)

    def make_mtp_head(self) -> Decoder | None:
        if not self._mtp_layers:
            return None
        block = f"layers.{self._mtp_layers[0]}"
        own = {
            "embedding_norm": "enorm",
            "hidden_norm": "hnorm",
            "merge": "eh_proj",
            "norm": "shared_head.norm",
        }
        return MtpHead(self, self._config, block, {k: f"{block}.{v}" for k, v in own.items()})


class DeepseekV3(DeepseekMixture):
    dialect = DeepseekMixture.dialect | ConfigSchema(
        defaults={
            "max_position_embeddings": 4096,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
        }
    )
    names = Llama.names.but(layers=LATENT_ATTENTION)

    def __init__(self, config: Config) -> None:
        super().__init__(config.changed(head_dim=config.size("qk_rope_head_dim")))
        if "q_lora_rank" not in config.values:
            self.names = self.names.but(
                layers={"blocks.{}.attention.q": "layers.{}.self_attn.q_proj"}
            )

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        sizes = ops.LatentProjection(
            heads=self.heads,
            rank=config.size("kv_lora_rank"),
            key_dim=config.size("qk_nope_head_dim"),
            rope_dim=self.head_dim,
            value_dim=config.size("v_head_dim"),
        )
        scale = (sizes.key_dim + sizes.rope_dim) ** -0.5 * yarn_score_factor(rope_section(config))
        q_rank = config.size("q_lora_rank") if "q_lora_rank" in config.values else None
        interleaved, bias = config.flag("rope_interleave", True), config.flag("attention_bias")
        return LatentAttention(self.width, sizes, q_rank, scale, interleaved, bias)


class DeepseekV2(DeepseekV3):
    dialect = DeepseekV3.dialect | ConfigSchema(
        defaults={
            "max_position_embeddings": 2048,
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
            "routed_scaling_factor": 1,
            "num_nextn_predict_layers": 0,
        },
        # Its publisher's code and transformers disagree on what renormalising does.
        fixed={"scoring_func": "softmax", "norm_topk_prob": False},
    )

    def make_router(self, config: Config) -> Router:
        method = config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy")
        groups = {} if method == "greedy" else expert_groups(config, rank_by=1)
        factor = config.positive("routed_scaling_factor")
        return Router(
            router_op(config, "n_routed_experts", renormalised=False, factor=factor, **groups)
        )


class Glm4MoeLite(DeepseekV3):
    dialect = DeepseekV3.dialect | ConfigSchema(
        defaults={
            "max_position_embeddings": 202752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 768,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.8,
        }
    )


class Glm4Moe(DeepseekMixture):
    dialect = DeepseekMixture.dialect | ConfigSchema(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "first_k_dense_replace": 1,
        }
    )
    names = Llama.names.but(layers=NORMED_ATTENTION)

    def make_rope(self, config: Config) -> ops.Rope:
        return partial_rope(config, self.head_dim, 0.5)

    def make_attention(self, config: Config, op: ops.Attention) -> nn.Module:
        bias = config.flag("attention_bias")
        if config.flag("use_qk_norm"):
            return NormedAttention(self.width, op, bias, self.eps, out_bias=False)
        return SelfAttention(self.width, op, bias, out_bias=False)
