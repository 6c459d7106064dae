"""Turns a router's logits into each token's experts and routing weights."""

import triton
import triton.language as tl


@triton.jit
def route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    logits_stride: tl.tensor,
    experts: tl.constexpr,
    chosen: tl.constexpr,
    sigmoid: tl.constexpr,
    renormalised: tl.constexpr,
    min_sum: tl.constexpr,
    factor: tl.constexpr,
    groups: tl.constexpr,
    chosen_groups: tl.constexpr,
    group_rank_by: tl.constexpr,
    tile_experts: tl.constexpr,
    index: tl.constexpr,
) -> None:
    """Grid: tokens. `selection_bias` and `expert_scales` may be None."""
    token = tl.program_id(0).to(index)
    expert = tl.arange(0, tile_experts)
    exists = expert < experts
    logit = tl.load(logits + token * logits_stride + expert, exists, float("-inf")).to(tl.float32)
    if sigmoid:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit, 0))
        score /= tl.sum(score, 0)

    ranked = logit
    if selection_bias is not None:
        ranked = score + tl.load(selection_bias + expert, exists, 0.0)
    elif chosen_groups < groups:
        ranked = score
    is_open = exists
    if chosen_groups < groups:
        group = expert // (experts // groups)
        group_score = tl.full([tile_experts], 0, tl.float32)
        for one in range(groups):
            is_best = _ranks(ranked, group == one, group_rank_by) < group_rank_by
            group_score = tl.where(
                group == one, tl.sum(tl.where(is_best, ranked, 0.0), 0), group_score
            )
        # Every expert now has its group's score, so the best groups are the best runs of experts.
        is_open = tl.full([tile_experts], 0, tl.int1)
        for _ in range(chosen_groups):
            best = _first_best(group_score, exists & (is_open == 0))
            is_open = is_open | (group == best // (experts // groups))

    rank = _ranks(ranked, is_open, chosen)
    taken = rank < chosen
    if renormalised:
        total = tl.sum(tl.where(taken, score, 0.0), 0)
        score /= tl.where(total < min_sum, min_sum, total)
    if expert_scales is not None:
        score *= tl.load(expert_scales + expert, exists, 0.0)
    tl.store(ids + token * chosen + rank, expert, taken)
    tl.store(shares + token * chosen + rank, score * factor, taken)


@triton.jit
def _ranks(values: tl.tensor, is_open: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Numbers the `count` best of the open values from 0. All others get `count`."""
    rank = tl.full(values.shape, count, tl.int32)
    for next_rank in range(count):
        best = _first_best(values, is_open & (rank == count))
        rank = tl.where(tl.arange(0, values.shape[0]) == best, next_rank, rank)
    return rank


@triton.jit
def _first_best(values: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    # A NaN makes its token's routing weights NaN, but the token must still choose valid expert ids.
    values = tl.where(values == values, values, float("inf"))
    best = tl.max(tl.where(is_open, values, float("-inf")), 0)
    return tl.min(
        tl.where(is_open & (values == best), tl.arange(0, values.shape[0]), values.shape[0]), 0
    )
