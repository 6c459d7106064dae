"""Tensor parallelism: keeps one rank's shard of each layer.

Attention, recurrent layers, MLPs and MoE layers are sharded as their `tp_plan` declares, and the
embedding and the head along the vocabulary. Every other layer is replicated.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import nn

from polyrail import ops
from polyrail.errors import OptionError
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Embedding, Fused, HeadBias, Layer, Linear
from polyrail.models.layers.parallel import (
    Collective,
    GatheredNorm,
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
from polyrail.ops.recurrent import LinearRecurrence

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
    weighted = {name.partition(".")[0] for name, _ in module.named_parameters()}
    for name in weighted:
        child = getattr(module, name)
        is_ours = isinstance(child, Layer) and type(child).__module__.startswith("polyrail.")
        is_nested = name not in plan.weighted_children and hasattr(child, "tp_plan")
        if not (is_nested or (is_ours and name in plan.weighted_children)):
            return False
    return True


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
    heads_by_rank, num_groups = _divide_heads(op, peers), _num_groups(op)
    group = op.heads // num_groups
    heads = heads_by_rank[peers.rank]
    groups = range(heads[0] // group, heads[-1] // group + 1)
    if isinstance(op, ops.Attention):
        slopes = op.alibi_slopes and op.alibi_slopes[heads.start : heads.stop]
        for one in attention.modules():  # It may hold another attention over the same heads.
            one.op = replace(one.op, heads=len(heads), kv_heads=len(groups), alibi_slopes=slopes)
    else:
        attention.op = replace(op, heads=len(heads), groups=len(groups))
    for kind, _ in list(attention.named_parameters()):
        _keep(attention, kind, rows=(heads,))

    def features(width: int, kept: range, count: int) -> range:
        return range(kept.start * width // count, kept.stop * width // count)

    for name, roles in plan.column_parallel.items():
        if layer := getattr(module, name):
            shares = ((heads, op.heads) if role in "qh" else (groups, num_groups) for role in roles)
            pairs = zip(layer.splits, shares, strict=True)
            _column_parallel(layer, [features(width, *share) for width, share in pairs])
    out = getattr(module, plan.row_parallel)
    by_rank = [features(out.op.in_features, kept, op.heads) for kept in heads_by_rank]
    if plan.norm_by_groups:
        norm, local = getattr(module, plan.norm_by_groups), by_rank[peers.rank]
        if num_groups >= peers.size:
            _column_parallel(norm, [local])
        else:
            setattr(
                module, plan.norm_by_groups, GatheredNorm(norm, _all_gather(by_rank, peers), local)
            )
    setattr(module, plan.row_parallel, _row_parallel(out, by_rank, peers))


def _shard_by_features(module: nn.Module, plan: ShardByFeatures, peers: ops.Peers) -> None:
    up, down = getattr(module, plan.column_parallel), getattr(module, plan.row_parallel)
    by_rank = _divide_features(down.op.in_features, quantization_of(down.op, "weight"), peers)
    for layer in up, *(getattr(module, name) for name in plan.between):
        _column_parallel(layer, [by_rank[peers.rank]] * len(layer.splits))
    setattr(module, plan.row_parallel, _row_parallel(down, by_rank, peers))


def _shard_each_expert(module: nn.Module, plan: ShardEachExpert, peers: ops.Peers) -> None:
    layer = getattr(module, plan.experts)
    op, quantization = layer.op, quantization_of(layer.op, "down")
    local = (by_rank := _divide_features(op.inner, quantization, peers))[peers.rank]
    if quantization and not all(shard_quantization(quantization, one) for one in by_rank):
        most = op.inner // quantization.group_size
        raise OptionError(
            f"tp is {peers.size}, but an expert has only {most} quantised blocks to divide among "
            "ranks. Lower it, or use pp."
        )
    matrices = op.experts * op.up_rows // op.inner  # A gated expert has two in `up`.
    for kind in ("up", "up_bias") if op.biased else ("up",):
        _keep(layer, kind, rows=_fused_rows([op.inner] * matrices, [local] * matrices))
    if peers.rank > 0:  # The all-reduce must add the bias only once.
        layer.down_bias = None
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


def _num_groups(op: ops.Attention | LinearRecurrence) -> int:
    return op.kv_heads if isinstance(op, ops.Attention) else op.groups


def _divide_heads(op: ops.Attention | LinearRecurrence, peers: ops.Peers) -> list[range]:
    """Query heads stay with their KV head, which is replicated if there are too few of them."""
    return divide(range(op.heads), peers.size, op.heads // _num_groups(op))


def _divide_features(
    count: int, quantization: ops.Quantization | None, peers: ops.Peers
) -> list[range]:
    """Shards end on the edges of quantisation groups, or else on multiples of `MIN_GROUP_SIZE`.

    The tiles in which kernels work and round their inputs divide that size, so none is split.
    """
    group_size = quantization.group_size if quantization else MIN_GROUP_SIZE
    return divide(range(count), peers.size, group_size, MIN_GROUP_SIZE)


def _column_parallel(layer: Fused[Any], outputs: list[range]) -> None:
    """Keeps one range of the outputs of each projection that the layer fuses."""
    for kind, _ in list(layer.named_parameters()):
        _keep(layer, kind, rows=_fused_rows(layer.splits, outputs))
    layer.resize(list(map(len, outputs)))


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
