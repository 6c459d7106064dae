"""Granite 4's hybrid, and MiniCPM. Both scale the embedding, each branch and the logits."""

from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.llama import IS_RECURRENT, Llama
from polyrail.models.families.mamba2 import make_mamba2_mixer, mixer_names
from polyrail.models.families.mixtures import router_op, stacked_experts
from polyrail.models.layers.basic import Scale
from polyrail.models.layers.blocks import Block, Mlp, ScaledBlock
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for

MOE = "layers.{}.block_sparse_moe"


class ScaledLlama(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = Scale(config.positive("embedding_multiplier", 1))
        self.logit_scale = Scale(1 / config.positive("logits_scaling", 1))

    def make_block(self, config: Config, index: int) -> Block:
        return ScaledBlock(
            super().make_block(config, index), config.positive("residual_multiplier", 1)
        )

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding_scale.forward(super().embed(ids))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.logit_scale.forward(super().logits(hidden))


class MiniCpm(ScaledLlama):
    dialect = Llama.dialect | ConfigSchema(
        defaults={"tie_word_embeddings": True},
        spellings={"embedding_multiplier": ("scale_emb",)},
        fixed={"sparse_config": None, "num_experts": 0},
    )

    def __init__(self, config: Config) -> None:
        residual = config.positive("scale_depth", 1) / config.size("num_hidden_layers") ** 0.5
        divisor = config.size("hidden_size") / config.positive("dim_model_base", 1)
        super().__init__(config.changed(residual_multiplier=residual, logits_scaling=divisor))


class GraniteMoeHybrid(ScaledLlama):
    dialect = Llama.dialect | ConfigSchema(
        defaults={
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "num_heads": 128,
            "n_groups": 1,
            "state_size": 256,
        },
        spellings={
            "num_heads": ("mamba_n_heads",),
            "n_groups": ("mamba_n_groups",),
            "state_size": ("mamba_d_state",),
            "conv_kernel": ("mamba_d_conv",),
            "use_bias": ("mamba_proj_bias",),
            "use_conv_bias": ("mamba_conv_bias",),
            "layer_types": ("layer_types", "layers_block_type"),
        },
        fixed={"hidden_act": "silu"},
    )
    names = Llama.names.but(**mixer_names("blocks.{}.attention", "layers.{}.mamba")).but(
        layers={
            "blocks.{}.mlp.router": f"{MOE}.router.layer",
            **{
                f"blocks.{{}}.{mlp}.{ours}": f"layers.{{}}.shared_mlp.{stored}_linear"
                for mlp in ("mlp", "mlp.shared")
                for ours, stored in (("up", "input"), ("down", "output"))
            },
        }
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        sizes = 2 * config.size("intermediate_size"), self.width
        published = stacked_experts(
            f"{MOE}.input_linear.weight", f"{MOE}.output_linear.weight", *sizes
        )
        renamed = stacked_experts(f"{MOE}.experts.gate_up_proj", f"{MOE}.experts.down_proj", *sizes)
        renamed["layers"] = {"blocks.{}.mlp.router": f"{MOE}.router"}
        self.names = self.names.but(**published, if_stored={"*.experts.down_proj": renamed})

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        usual = [True] * config.size("num_hidden_layers")
        if not config.for_each_layer("layer_types", IS_RECURRENT, usual)[index]:
            return super().make_mixer(config, index)
        inner = config.size("mamba_expand", 2) * self.width
        return make_mamba2_mixer(config, inner // config.divisor("num_heads", inner), self.eps)

    def attention_op(self, config: Config, index: int) -> ops.Attention:
        rope = self.rope if config.values.get("position_embedding_type") == "rope" else None
        scale = config.positive("attention_multiplier", 1)
        return replace(super().attention_op(config, index), scale=scale, rope=rope)

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        shared = Mlp(self.width, config.size("shared_intermediate_size", 1024), self.gate, False)
        if not config.count("num_local_experts", 0):
            return shared
        router = Router(router_op(config, "num_local_experts"))
        return RoutedMoE(
            router, experts_for(router, config.size("intermediate_size"), self.gate), shared
        )
