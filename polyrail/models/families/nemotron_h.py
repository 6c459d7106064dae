from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Decoder
from polyrail.models.families.mamba2 import Mamba2, make_mamba2_mixer
from polyrail.models.families.mixtures import sigmoid_router, with_routed_experts
from polyrail.models.layers.basic import Norm
from polyrail.models.layers.blocks import Mlp, OneBranchBlock, SelfAttention
from polyrail.models.layers.routing import RoutedMoE, experts_for

STORED = "layers.{}.mixer"
SQUARED_RELU = ops.Activation(kind="relu", variant="squared")
KINDS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
"""The letters are those of `hybrid_override_pattern`."""


class NemotronH(Decoder):
    """Each block has one branch: Mamba2, attention without positions, an MLP or experts."""

    dialect = ConfigSchema(
        defaults={"max_position_embeddings": 4096, "n_groups": 8, "state_size": 128},
        spellings={
            "num_heads": ("mamba_num_heads",),
            "state_size": ("ssm_state_size",),
            "n_groups": ("mamba_n_groups", "n_groups"),
            "conv_kernel": ("mamba_d_conv", "conv_kernel"),
            "use_conv_bias": ("mamba_conv_bias", "use_conv_bias"),
            "time_step_limit": ("mamba_dt_limit", "time_step_limit"),
            "head_dim": ("head_dim", "attention_head_dim"),
            "layer_types": ("layers_block_type", "layer_types"),
        },
        fixed={
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "attention_bias": False,
            "sliding_window": None,
        },
    )
    names = Mamba2.names.but(
        prefixes=("backbone.", "model."),
        module_prefix="model.",
        layers={
            "blocks.{}.mixer.qkv": tuple(f"{STORED}.{x}_proj" for x in "qkv"),
            "blocks.{}.mixer.out": f"{STORED}.o_proj",
            "blocks.{}.mlp.up": f"{STORED}.up_proj",
            "blocks.{}.mlp.down": f"{STORED}.down_proj",
            "blocks.{}.mlp.narrow": f"{STORED}.fc1_latent_proj",
            "blocks.{}.mlp.widen": f"{STORED}.fc2_latent_proj",
        },
        ignored=("mtp.*",),
    )

    def __init__(self, config: Config) -> None:
        self.width, self.eps = config.size("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
        super().__init__(config, self.width)
        self.context_length, kinds = config.size("max_position_embeddings"), _kinds(config)
        self.blocks = nn.ModuleList(self.make_block(config, kind) for kind in kinds)
        self.norm = Norm("rms", self.width, self.eps)
        if "E" in kinds:
            self.names = with_routed_experts(
                self.names, config, "n_routed_experts", STORED, ups=("up_proj",)
            )

    def make_block(self, config: Config, kind: str) -> OneBranchBlock:
        norm, bias = Norm("rms", self.width, self.eps), config.flag("mlp_bias")
        if kind == "M":
            return OneBranchBlock(
                norm, make_mamba2_mixer(config, config.size("mamba_head_dim"), self.eps)
            )
        if kind == "*":
            heads, head_dim = config.size("num_attention_heads"), config.size("head_dim", 128)
            kv_heads = config.divisor("num_key_value_heads", heads, default=8)
            op = ops.Attention(
                heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5
            )
            return OneBranchBlock(
                norm, SelfAttention(self.width, op, qkv_bias=False, out_bias=False)
            )
        if kind == "-":
            return OneBranchBlock(
                norm, None, Mlp(self.width, config.size("intermediate_size"), SQUARED_RELU, bias)
            )
        router, latent = sigmoid_router(config), config.size("moe_latent_size", self.width)
        experts = experts_for(
            router, config.size("moe_intermediate_size"), SQUARED_RELU, width=latent
        )
        shared = Mlp(
            self.width, config.size("moe_shared_expert_intermediate_size"), SQUARED_RELU, bias
        )
        return OneBranchBlock(norm, None, RoutedMoE(router, experts, shared, projection_bias=bias))


def _kinds(config: Config) -> list[str]:
    if isinstance(listed := config.values.get("layer_types"), list) and listed:
        return config.for_each_layer("layer_types", KINDS, listed)
    pattern = config.values.get("hybrid_override_pattern")
    if not (isinstance(pattern, str) and pattern and set(pattern) <= set(KINDS.values())):
        raise config.complaint("hybrid_override_pattern", "one of M, *, - and E for each layer")
    return list(pattern)
