from torch import nn

from polyrail import ops
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import Decoder
from polyrail.models.families.llama import Llama
from polyrail.models.families.mixtures import router_op, with_routed_experts
from polyrail.models.families.mtp import MtpHead
from polyrail.models.layers.basic import parameter
from polyrail.models.layers.blocks import Mlp
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for
from polyrail.models.weight_names import Stacked

COMMON = ConfigSchema(
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    spellings={"attention_bias": ("use_bias",), "mlp_bias": ("use_bias",)},
)
SELECTION_BIAS = "blocks.{}.mlp.router.selection_bias"
MTP_LAYERS = {
    "embedding_norm": "mtp_emb_norm.0",
    "hidden_norm": "mtp_hidden_norm.0",
    "merge": "mtp_linear_proj.0",
}


class Ernie(Llama):
    """ERNIE 4.5: Llama with interleaved RoPE."""

    dialect = COMMON | ConfigSchema(defaults={"num_key_value_heads": 2, "head_dim": 128})

    def make_rope(self, config: Config) -> ops.Rope:
        return ops.Rope(head_dim=self.head_dim, rotary_dim=self.head_dim, interleaved=True)


class ErnieMoe(Ernie):
    dialect = COMMON | ConfigSchema(
        defaults={"num_key_value_heads": 4, "moe_num_shared_experts": 2},
        spellings={
            "num_experts": ("moe_num_experts", "num_experts"),
            "num_experts_per_tok": ("moe_k", "num_experts_per_tok"),
            "num_nextn_predict_layers": ("num_nextn_predict_layers", "num_mtp_layers"),
        },
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._config = config
        self.head.bias = parameter(self.vocab_size) if config.flag("mlp_bias") else None
        renamed = {SELECTION_BIAS: "layers.{}.mlp.gate.moe_statics.e_score_correction_bias"}
        self.names = with_routed_experts(self.names, config, "num_experts").but(
            parameters={SELECTION_BIAS: "layers.{}.mlp.moe_statics.e_score_correction_bias"},
            stacked={SELECTION_BIAS: Stacked(config.size("num_experts"))},
            if_stored={"*.gate.moe_statics.*": {"parameters": renamed}},
            ignored=(*self.names.ignored, "mtp_*"),
        )

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        first, last = config.count("moe_layer_start_index", 1), config.size("num_hidden_layers") - 1
        if config.values.get("moe_layer_end_index", -1) != -1:
            last = config.count("moe_layer_end_index")
        if not first <= index <= last or (index + 1) % config.size("moe_layer_interval", 1):
            return super().make_mlp(config, index)
        op = router_op(config, "num_experts", min_sum=config.number("moe_norm_min", 1e-12))
        router, inner = Router(op, selection_bias=True), config.size("moe_intermediate_size")
        shared_inner, bias = (
            inner * config.count("moe_num_shared_experts", 0),
            config.flag("mlp_bias"),
        )
        shared = Mlp(self.width, shared_inner, self.gate, bias) if shared_inner else None
        return RoutedMoE(router, experts_for(router, inner, self.gate), shared)

    def make_mtp_head(self) -> Decoder | None:
        has_head = self._config.count("num_nextn_predict_layers", 0)
        return MtpHead(self, self._config, "mtp_block.0", MTP_LAYERS) if has_head else None
