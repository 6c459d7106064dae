from dataclasses import replace

from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config, ConfigSchema
from polyrail.models.decoder import BlockArguments
from polyrail.models.families.gemma3 import Gemma3
from polyrail.models.families.gemma4_blocks import (
    Gemma4Attention,
    Gemma4Block,
    Gemma4SharedAttention,
    ParallelExperts,
    PerLayerBranch,
)
from polyrail.models.families.llama import Llama, slides
from polyrail.models.families.mixtures import router_op
from polyrail.models.layers.basic import Add, Attention, Embedding, Linear, Scale, head_norm
from polyrail.models.layers.blocks import Block, Mlp
from polyrail.models.layers.rope import Rotary
from polyrail.models.layers.routing import RoutedMoE, Router, experts_for
from polyrail.models.weight_names import Stacked

ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
LAYERS = {
    "experts.moe.router": "router.proj",
    "experts.norm": "pre_feedforward_layernorm_2",
    "experts.out_norm": "post_feedforward_layernorm_2",
    "experts.dense_norm": "post_feedforward_layernorm_1",
    "per_layer.up": "per_layer_input_gate",
    "per_layer.down": "per_layer_projection",
    "per_layer.norm": "post_per_layer_input_norm",
}
PARAMETERS = {
    "experts.router_norm.weight": "router.scale",
    "experts.moe.router.expert_scales": "router.per_expert_scale",
    "experts.moe.experts.up": "experts.gate_up_proj",
    "experts.moe.experts.down": "experts.down_proj",
    "scalar.factor": "layer_scalar",
}


def _in_each_block(names: dict[str, str]) -> dict[str, str]:
    return {f"blocks.{{}}.{ours}": f"layers.{{}}.{stored}" for ours, stored in names.items()}


class PerLayerEmbedding(nn.Module):
    """Gives every block a small embedding of its own, partly projected from the main one."""

    def __init__(self, tokens: int, width: int, layers: int, inner: int, eps: float) -> None:
        super().__init__()
        self.table, self.table_scale = Embedding(tokens, layers * inner), Scale(inner**0.5)
        self.projection, self.projection_scale = (
            Linear(width, [layers * inner], False),
            Scale(width**-0.5),
        )
        self.norm, self.add, self.sum_scale = head_norm(inner, eps), Add(), Scale(0.5**0.5)

    def forward(self, ids: Tensor, embedded: Tensor) -> Tensor:
        projected = self.norm(self.projection_scale(self.projection(embedded)))
        return self.sum_scale.forward(self.add(projected, self.table_scale(self.table(ids))))


class Gemma4(Llama):
    """Full and sliding blocks have heads of different sizes, and the last blocks may share KV."""

    dialect = ConfigSchema(
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "rope_parameters": ROPES,
        },
        spellings={"hidden_act": ("hidden_activation",), "num_experts_per_tok": ("top_k_experts",)},
    )
    names = replace(Gemma3.names, converted={}).but(
        layers={
            **_in_each_block(LAYERS),
            "per_layer.table": "embed_tokens_per_layer",
            "per_layer.projection": "per_layer_model_projection",
            "per_layer.norm": "per_layer_projection_norm",
        },
        parameters=_in_each_block(PARAMETERS),
    )

    def __init__(self, config: Config) -> None:
        config.choice("use_bidirectional_attention", ("vision",), "vision")  # which text ignores
        depth = config.size("num_hidden_layers")
        self.is_local = [slides(config, at, (at + 1) % 6 > 0) for at in range(depth - 1)] + [False]
        self._first_sharing = depth - config.count("num_kv_shared_layers", 0)
        self._kv_sources: dict[bool, Attention] = {}
        self._per_layer_width = config.count("hidden_size_per_layer_input", 0)
        super().__init__(config)
        self.local_rotary = self._rotary(config, "sliding_attention", self.head_dim)
        self.embedding_scale = Scale(self.width**0.5)
        self.cap = Scale(soft_cap=config.number("final_logit_softcapping", 0) or None)
        if inner := self._per_layer_width:
            if (tokens := config.size("vocab_size_per_layer_input")) < self.vocab_size:
                raise config.complaint("vocab_size_per_layer_input", "at least vocab_size")
            self.per_layer = PerLayerEmbedding(tokens, self.width, depth, inner, self.eps)
            self.carried_width, self.first_stage_layers = depth * inner, ("per_layer",)
        if config.flag("enable_moe_block"):
            heights = {"up": 2 * config.size("moe_intermediate_size"), "down": self.width}
            stacked = {
                f"blocks.{{}}.experts.moe.experts.{k}": Stacked(v) for k, v in heights.items()
            }
            self.names = self.names.but(stacked=stacked)
        # Checkpoints keep the key and value projections that the sharing blocks never use.
        unused = (f"layers.{at}.self_attn.[kv]_*" for at in range(self._first_sharing, depth))
        self.names = self.names.but(ignored=(*self.names.ignored, *unused))

    def make_rope(self, config: Config) -> ops.Rope:
        return ops.Rope(head_dim=self.head_dim, rotary_dim=self.head_dim)

    def make_rotary(self, config: Config) -> Rotary:
        head_dim = self.attention_op(config, len(self.is_local) - 1).head_dim
        return self._rotary(config, "full_attention", head_dim)

    def attention_op(self, config: Config, index: int) -> ops.Attention:
        config = _of_layer(config, index, self.is_local[index])
        head_dim = config.size("head_dim")
        return ops.Attention(
            heads=self.heads,
            kv_heads=config.divisor("num_key_value_heads", self.heads),
            head_dim=head_dim,
            scale=1,
            window=config.size("sliding_window") if self.is_local[index] else None,
            rope=ops.Rope(head_dim=head_dim, rotary_dim=head_dim),
        )

    def make_mixer(self, config: Config, index: int) -> nn.Module:
        is_local, bias = self.is_local[index], config.flag("attention_bias")
        if index >= self._first_sharing:
            if is_local not in self._kv_sources:
                raise config.complaint(
                    "num_kv_shared_layers", "small enough to leave a layer of each type"
                )
            return Gemma4SharedAttention(self.width, self._kv_sources[is_local], bias, self.eps)
        has_v = is_local or not config.flag("attention_k_eq_v")
        mixer = Gemma4Attention(self.width, self.attention_op(config, index), bias, self.eps, has_v)
        self._kv_sources[is_local] = mixer.attend
        return mixer

    def make_mlp(self, config: Config, index: int) -> nn.Module:
        is_wide = config.flag("use_double_wide_mlp") and index >= self._first_sharing
        return Mlp(self.width, config.size("intermediate_size") * (1 + is_wide), self.gate, False)

    def make_block(self, config: Config, index: int) -> Block:
        experts = per_layer = None
        if config.flag("enable_moe_block"):
            router = Router(router_op(config, "num_experts"), expert_scales=True)
            moe = RoutedMoE(
                router, experts_for(router, config.size("moe_intermediate_size"), self.gate)
            )
            experts = ParallelExperts(moe, self.eps)
        if self._per_layer_width:
            per_layer = PerLayerBranch(self.width, self._per_layer_width, self.gate.kind, self.eps)
        return Gemma4Block(super().make_block(config, index), self.eps, experts, per_layer)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding_scale.forward(super().embed(ids))

    def carried_inputs(self, embedded: Tensor, batch: Batch) -> Tensor:
        return self.per_layer.forward(batch.ids, embedded)

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        angles, depth = (
            {True: self.local_rotary(batch), False: self.rotary(batch)},
            len(self.is_local),
        )
        embedded = [None] * depth if batch.carried is None else batch.carried.chunk(depth, dim=1)
        return [(batch, angles[self.is_local[at]], embedded[at]) for at in range(depth)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.cap.forward(super().logits(hidden))

    def _rotary(self, config: Config, kind: str, head_dim: int) -> Rotary:
        rope = config.section("rope_parameters").section(kind)
        rope.choice("rope_type", ("default", "linear", "yarn", "proportional"), "default")
        return Rotary(rope, head_dim, config.size("max_position_embeddings"))


def _of_layer(config: Config, index: int, is_local: bool) -> Config:
    """Newer configs list what differs by layer. Older ones have a second set of keys."""
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        key = next((key for key in listed.values if key.isdigit() and int(key) == index), "")
        own = listed.section(key)
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.complaint(min(others), "the same for all layers")
        return config.changed(**own.values)
    if is_local:
        return config
    if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config.values:
        config = config.changed(num_key_value_heads=config.size("num_global_key_value_heads"))
    return config.changed(head_dim=config.size("global_head_dim", 512))
