"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most blocks, and gated attention in the others."""

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.families.gemma import with_norms_around_one
from polyrail.models.families.llama import IS_RECURRENT, Llama
from polyrail.models.families.qwen2_moe import QwenMixture
from polyrail.models.families.qwen3 import NORMED_ATTENTION
from polyrail.models.layers.basic import Attention, Gate, Linear, head_norm
from polyrail.models.layers.recurrent import GatedDeltaNet
from polyrail.models.layers.rope import partial_rope
from polyrail.models.layers.tp_plan import ShardByHeads
from polyrail.models.weight_names import Regrouped, Stacked

OURS, STORED = "blocks.{}.attention", "layers.{}.linear_attn"


class GatedAttention(nn.Module):
    """Attention with QK-norm, whose output is multiplied by the sigmoid of a second query."""

    tp_plan = ShardByHeads(
        attention="attend",
        column_parallel={"q": "qq", "kv": "kv"},
        row_parallel="out",
        replicated=("q_norm", "k_norm"),
    )

    def __init__(self, width: int, op: ops.Attention, bias: bool, eps: float) -> None:
        super().__init__()
        q_width, kv_width = op.heads * op.head_dim, op.kv_heads * op.head_dim
        self.q, self.kv = Linear(width, [q_width] * 2, bias), Linear(width, [kv_width] * 2, bias)
        self.q_norm, self.k_norm = (head_norm(op.head_dim, eps) for _ in "qk")
        self.attend, self.gate = Attention(op), Gate(sigmoid=True)
        self.out = Linear(q_width, [width], bias)

    def forward(self, x: Tensor, batch: Batch, angles: Tensor | None) -> Tensor:
        (q, gate), (k, v) = self.q.parts(x), self.kv.parts(x)
        y = self.attend(self.q_norm(q), self.k_norm(k), v, angles, batch)
        return self.out.forward(self.gate(y, gate))


class Qwen35(Llama):
    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
        },
        fixed={"hidden_act": "silu", "attn_output_gate": True},
    )
    # The norm inside DeltaNet is the only one whose weight is stored as it is.
    names = with_norms_around_one(Llama.names.but(layers=NORMED_ATTENTION)).but(
        prefixes=("model.", "language_model."),
        module_prefix="model.",
        layers={
            f"{OURS}.kv": ("layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
            f"{OURS}.in_proj": (f"{STORED}.in_proj_qkv", f"{STORED}.in_proj_z"),
            f"{OURS}.gates": (f"{STORED}.in_proj_b", f"{STORED}.in_proj_a"),
            f"{OURS}.conv": f"{STORED}.conv1d",
            f"{OURS}.norm": f"{STORED}.norm",
            f"{OURS}.out_proj": f"{STORED}.out_proj",
        },
        parameters={
            f"{OURS}.recurrence.a_log": f"{STORED}.A_log",
            f"{OURS}.recurrence.dt_bias": f"{STORED}.dt_bias",
        },
        splits_in_each={f"{OURS}.in_proj": (3, 1)},
        stacked={f"{OURS}.conv.weight": Stacked(1)},
        ignored=("*.inv_freq", "mtp.*"),
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        query_and_gate = Regrouped(self.heads, sizes=(self.head_dim, self.head_dim))
        self.names = self.names.but(converted={f"{OURS}.q": query_and_gate})

    def make_rope(self, config: Config) -> ops.Rope:
        # For text, M-RoPE's three positions are equal, which makes it ordinary RoPE.
        return partial_rope(config, self.head_dim, 0.25)

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        interval = config.size("full_attention_interval", 4)
        usual = [(at + 1) % interval > 0 for at in range(config.size("num_hidden_layers"))]
        if not config.for_each_layer("layer_types", IS_RECURRENT, usual)[index]:
            op = self.attention_op(config, index)
            return GatedAttention(self.width, op, config.flag("attention_bias"), self.eps)
        taps = config.size("linear_conv_kernel_dim")
        return GatedDeltaNet(self.width, delta_rule(config), taps, self.eps)


class Qwen35Moe(Qwen35, QwenMixture):
    dialect = Qwen35.dialect | ConfigSchema(
        defaults={"num_key_value_heads": 2, "norm_topk_prob": True}
    )


class Qwen3Next(Qwen35Moe):
    """Stores DeltaNet's projections in two tensors, whose rows are grouped by key head."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        op = delta_rule(config)
        heads = op.heads // op.groups
        sizes = op.key_dim, op.key_dim, heads * op.value_dim, heads * op.value_dim
        self.names = self.names.but(
            layers={
                f"{OURS}.in_proj": f"{STORED}.in_proj_qkvz",
                f"{OURS}.gates": f"{STORED}.in_proj_ba",
            },
            splits_in_each={f"{OURS}.in_proj": (4,)},
            converted={
                f"{OURS}.in_proj": Regrouped(op.groups, sizes=sizes),
                f"{OURS}.gates": Regrouped(op.groups, sizes=(heads, heads)),
            },
        )


def delta_rule(config: Config) -> ops.GatedDeltaRule:
    heads = config.size("linear_num_value_heads")
    return ops.GatedDeltaRule(
        heads=heads,
        groups=config.divisor("linear_num_key_heads", heads),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
    )
