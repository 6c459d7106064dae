"""What the families with a `RoutedMoE` have in common: their routers and their weights' names."""

from typing import Any

from polyrail import ops
from polyrail.models.config import Config
from polyrail.models.families.mistral import chosen_experts
from polyrail.models.layers.routing import Router
from polyrail.models.weight_names import Stacked, WeightNames

GATED = ("gate_proj", "up_proj")
UP, DOWN = "blocks.{}.mlp.experts.up", "blocks.{}.mlp.experts.down"


def router_op(config: Config, experts_key: str, **rule: Any) -> ops.Router:
    experts = config.size(experts_key)
    chosen = chosen_experts(config, experts, default=config.size("num_experts_per_tok"))
    return ops.Router(width=config.size("hidden_size"), experts=experts, chosen=chosen, **rule)


def expert_groups(config: Config, rank_by: int) -> dict[str, int]:
    """The settings of a router that first picks some groups of experts."""
    experts = config.size("n_routed_experts")
    groups, chosen = config.divisor("n_group", experts, default=1), config.size("topk_group", 1)
    size = experts // groups
    if chosen > groups or chosen * size < config.size("num_experts_per_tok"):
        raise config.complaint("topk_group", "at most n_group, and cover num_experts_per_tok")
    if chosen < groups and size < rank_by:
        raise config.complaint("n_group", f"small enough for groups of {rank_by} experts")
    return {"groups": groups, "chosen_groups": chosen, "group_rank_by": rank_by}


def sigmoid_router(config: Config) -> Router:
    """DeepSeek-V3's router, which many later families have taken over."""
    op = router_op(
        config,
        "n_routed_experts",
        scoring="sigmoid",
        renormalised=config.flag("norm_topk_prob", True),
        factor=config.positive("routed_scaling_factor", 1),
        **expert_groups(config, rank_by=2),
    )
    return Router(op, selection_bias=True)


def stacked_experts(up: str, down: str, up_rows: int, width: int) -> dict[str, Any]:
    """Arguments for `WeightNames.but`, where two tensors hold the matrices of all experts."""
    return {
        "parameters": {UP: up, DOWN: down},
        "stacked": {UP: Stacked(up_rows), DOWN: Stacked(width)},
    }


def with_routed_experts(
    names: WeightNames,
    config: Config,
    experts_key: str,
    moe: str = "layers.{}.mlp",
    shared: str = "shared_experts",
    ups: tuple[str, ...] = GATED,
) -> WeightNames:
    """Checkpoints hold each expert by itself, or all of a layer's in two tensors."""

    def each(parts: tuple[str, ...]) -> tuple[str, ...]:
        experts = range(config.count(experts_key))
        return tuple(f"{moe}.experts.{one}.{part}.weight" for one in experts for part in parts)

    stacked = stacked_experts(
        f"{moe}.experts.{'gate_up_proj' if ups == GATED else 'up_proj'}",
        f"{moe}.experts.down_proj",
        len(ups) * config.size("moe_intermediate_size"),
        config.size("moe_latent_size", config.size("hidden_size")),
    )
    return names.but(
        layers={
            "blocks.{}.mlp.router": f"{moe}.gate",
            "blocks.{}.mlp.shared.up": tuple(f"{moe}.{shared}.{part}" for part in ups),
            "blocks.{}.mlp.shared.down": f"{moe}.{shared}.down_proj",
            "blocks.{}.mlp.shared_gate": f"{moe}.shared_expert_gate",
        },
        parameters={
            "blocks.{}.mlp.router.selection_bias": f"{moe}.gate.e_score_correction_bias",
            UP: each(ups),
            DOWN: each(("down_proj",)),
        },
        if_stored={"*.experts.down_proj": stacked},
    )
