"""Tensor parallelism: keeps one rank's shard of each layer.

Attention, MLPs and MoE layers are sharded as their `tp_plan` declares, and the embedding and the
head along the vocabulary. Every other layer is replicated.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import nn

from polyrail import ops
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Embedding, Experts, HeadBias, Layer, Linear, Norm
from polyrail.models.layers.parallel import (
    Collective,
    ShardedEmbedding,
    ShardedExperts,
    ShardedHead,
    ShardedLinear,
    VocabParallelLookup,
)
from polyrail.models.layers.tp_plan import ShardByFeatures, ShardByHeads, ShardEachExpert, TpPlan
from polyrail.models.quantized.shards import MIN_GROUP_SIZE, shard_quantization
from polyrail.models.quantized.swap import quantization_of
from polyrail.models.shard_spec import ShardSpec, merge_ranges
from polyrail.models.sharding.partition import divide

logger = logging.getLogger(__name__)


def max_tp_size(model: Decoder) -> tuple[int, str]:
    """The most ranks that can each have a shard of every layer, and the reason for that limit."""
    limits = [(model.vocab_size, "tokens in its vocabulary")]
    limits += [_limit(*planned) for planned in _plans(model) if _plan_covers(*planned)]
    most, things = min(limits)
    return most, f"the model has only {most} {things} to divide among ranks"


def keep_shard(model: Decoder, peers: ops.Peers) -> None:
    replicated = set()
    for module, plan in _plans(model):
        if not _plan_covers(module, plan):
            replicated.add(type(module).__name__)
            continue
        match plan:
            case ShardByHeads():
                _shard_by_heads(module, plan, peers)
            case ShardByFeatures():
                _shard_by_features(module, plan, peers)
            case ShardEachExpert():
                _shard_each_expert(module, plan, peers)
    for name in sorted(replicated):
        logger.warning("%s has layers of its own, so every rank holds and runs all of it.", name)
    for bias in model.modules():
        if isinstance(bias, HeadBias):
            _keep(bias, "weight", columns=_divide_heads(bias.attention, peers)[peers.rank])
    _shard_vocabulary(model, peers)


def _plans(model: Decoder) -> list[tuple[nn.Module, TpPlan]]:
    declared = ((module, getattr(module, "tp_plan", None)) for module in model.modules())
    return [(module, plan) for module, plan in declared if isinstance(plan, TpPlan)]


def _plan_covers(module: nn.Module, plan: TpPlan) -> bool:
    """A subclass that adds weights, or replaces a layer, may mix what different ranks compute."""
    children = plan.weighted_children
    if {name.partition(".")[0] for name, _ in module.named_parameters()} != children:
        return False
    return all(type(module.get_submodule(name)) in (Linear, Experts, Norm) for name in children)


def _limit(module: nn.Module, plan: TpPlan) -> tuple[int, str]:
    match plan:
        case ShardByHeads():
            return getattr(module, plan.attention).op.heads, "attention heads"
        case ShardByFeatures():
            return getattr(module, plan.row_parallel).op.in_features, "features in an MLP"
        case ShardEachExpert():
            return getattr(module, plan.experts).op.inner, "features in an expert"


def _shard_by_heads(module: nn.Module, plan: ShardByHeads, peers: ops.Peers) -> None:
    attention = getattr(module, plan.attention)
    op = attention.op
    heads_by_rank, group = _divide_heads(op, peers), op.heads // op.kv_heads
    heads = heads_by_rank[peers.rank]
    kv_heads = range(heads[0] // group, heads[-1] // group + 1)
    slopes = op.alibi_slopes and op.alibi_slopes[heads.start : heads.stop]
    attention.op = replace(op, heads=len(heads), kv_heads=len(kv_heads), alibi_slopes=slopes)

    def features(of_heads: range) -> range:
        return range(of_heads.start * op.head_dim, of_heads.stop * op.head_dim)

    for name, roles in plan.column_parallel.items():
        outputs = [features(heads if role == "q" else kv_heads) for role in roles]
        _column_parallel(getattr(module, name), outputs)
    out = _row_parallel(getattr(module, plan.row_parallel), [*map(features, heads_by_rank)], peers)
    setattr(module, plan.row_parallel, out)


def _shard_by_features(module: nn.Module, plan: ShardByFeatures, peers: ops.Peers) -> None:
    up, down = getattr(module, plan.column_parallel), getattr(module, plan.row_parallel)
    by_rank = _divide_features(down.op.in_features, quantization_of(down.op, "weight"), peers)
    _column_parallel(up, [by_rank[peers.rank]] * len(up.splits))
    setattr(module, plan.row_parallel, _row_parallel(down, by_rank, peers))


def _shard_each_expert(module: nn.Module, plan: ShardEachExpert, peers: ops.Peers) -> None:
    layer = getattr(module, plan.experts)
    op, quantization = layer.op, quantization_of(layer.op, "down")
    local = _divide_features(op.inner, quantization, peers)[peers.rank]
    matrices = 2 * op.experts  # `up` stacks a gate and an up projection for each expert.
    _keep(layer, "up", rows=_fused_rows([op.inner] * matrices, [local] * matrices))
    _keep(layer, "down", columns=local)
    layer.op = replace(op, inner=len(local))
    if quantization:
        layer.op = replace(layer.op, down_quantization=shard_quantization(quantization, local))
    setattr(module, plan.experts, ShardedExperts(layer, Collective(ops.AllReduce(peers=peers))))


def _shard_vocabulary(model: Decoder, peers: ops.Peers) -> None:
    by_rank = _divide_features(model.vocab_size, None, peers)
    local = by_rank[peers.rank]
    if type(getattr(model, "head", None)) is Linear:  # Most pipeline stages have no head.
        _column_parallel(model.head, [local])
        lookup = VocabParallelLookup(local, peers)
        model.head = ShardedHead(model.head, _all_gather(by_rank, peers), lookup)
    if type(model.embedding) is Embedding:
        _keep(model.embedding, "weight", rows=(local,))
        model.embedding = ShardedEmbedding(model.embedding, VocabParallelLookup(local, peers))


def _divide_heads(op: ops.Attention, peers: ops.Peers) -> list[range]:
    """Query heads stay with their KV head, which is replicated if there are too few of them."""
    return divide(range(op.heads), peers.size, op.heads // op.kv_heads)


def _divide_features(
    count: int, quantization: ops.Quantization | None, peers: ops.Peers
) -> list[range]:
    """Shards end on the edges of quantisation groups, or else on multiples of `MIN_GROUP_SIZE`.

    The tiles in which kernels work and round their inputs divide that size, so none is split.
    """
    group_size = quantization.group_size if quantization else MIN_GROUP_SIZE
    return divide(range(count), peers.size, group_size, MIN_GROUP_SIZE)


def _column_parallel(layer: Linear, outputs: list[range]) -> None:
    """Keeps one range of the outputs of each projection that the layer fuses."""
    for kind, _ in list(layer.named_parameters()):
        _keep(layer, kind, rows=_fused_rows(layer.splits, outputs))
    layer.splits = list(map(len, outputs))
    layer.op = replace(layer.op, out_features=sum(layer.splits))


def _row_parallel(layer: Linear, inputs_by_rank: list[range], peers: ops.Peers) -> Linear:
    """Shards a layer of whose inputs each rank has computed one range."""
    quantization, local = quantization_of(layer.op, "weight"), inputs_by_rank[peers.rank]
    if quantization and not all(shard_quantization(quantization, x) for x in inputs_by_rank):
        # Quantisation groups span ranks, as with GPTQ's act-order. The layer then gathers its
        # inputs, and is column parallel instead.
        outputs_by_rank = _divide_features(layer.op.out_features, None, peers)
        _column_parallel(layer, [outputs_by_rank[peers.rank]])
        before, after = _all_gather(inputs_by_rank, peers), _all_gather(outputs_by_rank, peers)
        return ShardedLinear(layer, before=before, after=after)
    _keep(layer, "weight", columns=local)
    if peers.rank > 0:  # The all-reduce must add the bias only once.
        layer.bias = None
    changes: dict[str, Any] = {"in_features": len(local)}
    if quantization:
        changes["quantization"] = shard_quantization(quantization, local)
    layer.op = replace(layer.op, **changes)
    return ShardedLinear(layer, after=Collective(ops.AllReduce(peers=peers)))


def _all_gather(by_rank: list[range], peers: ops.Peers) -> Collective:
    return Collective(ops.AllGather(peers=peers, widths=tuple(map(len, by_rank))))


def _fused_rows(heights: Sequence[int], rows: Sequence[range]) -> tuple[range, ...]:
    """Translates a range of rows in each of several stacked matrices to rows of the stack."""
    tops = accumulate(heights[:-1], initial=0)
    pairs = zip(tops, rows, strict=True)
    return merge_ranges(range(top + x.start, top + x.stop) for top, x in pairs)


def _keep(layer: Layer[Any], kind: str, **rows_or_columns: Any) -> None:
    """Shrinks a parameter to a shard, and records which shard the loader has to read into it."""
    whole = layer.get_parameter(kind)
    layer.shard_specs[kind] = shard = replace(ShardSpec.all_of(whole.shape), **rows_or_columns)
    setattr(layer, kind, nn.Parameter(whole.new_empty(shard.shape[: whole.ndim])))
