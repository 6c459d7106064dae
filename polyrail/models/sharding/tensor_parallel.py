"""Tensor parallelism: how the ranks of a stage share each of the layers that families are made of.

A branch's first projections are cut by their outputs and its last by its inputs, so that the ranks
meet once, to add their results. The embedding and the head are cut by the vocabulary. Whatever is
not named here is whole on every rank.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import nn

from polyrail import ops
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Embedding, Experts, HeadBias, Layer, Linear, Norm
from polyrail.models.layers.blocks import CrossAttention, Mlp, MoE, NormedAttention, SelfAttention
from polyrail.models.quantized.shards import LEAST_GROUP, narrowed
from polyrail.models.quantized.swap import quantization_of
from polyrail.models.shard_spec import ShardSpec, joined
from polyrail.models.sharding.layers import (
    Collective,
    ShardedEmbedding,
    ShardedExperts,
    ShardedHead,
    ShardedLinear,
    ShardedLookup,
)
from polyrail.models.sharding.partition import divide

logger = logging.getLogger(__name__)

AnyAttention = SelfAttention | NormedAttention | CrossAttention
Branch = AnyAttention | Mlp | MoE

WEIGHTED_PARTS = {
    SelfAttention: {"qkv", "out"},
    NormedAttention: {"q", "k", "v", "q_norm", "k_norm", "out"},
    CrossAttention: {"q", "kv", "out"},
    Mlp: {"up", "down"},
    MoE: {"router", "experts"},
}
PROJECTIONS = ("qkv", "kv", "q", "k", "v")
"""Each name spells what its rows hold."""


def most_shares(model: Decoder) -> tuple[int, str]:
    """How many ranks can each have a part of every layer, and why no more can."""
    limits = [(model.vocab_size, "tokens in its vocabulary")]
    for branch in filter(_is_known, _branches(model)):
        if isinstance(branch, Mlp):
            limits.append((branch.down.op.in_features, "features in an MLP"))
        elif isinstance(branch, MoE):
            limits.append((branch.experts.op.inner, "features in an expert"))
        else:
            limits.append((branch.attend.op.heads, "attention heads"))
    most, things = min(limits)
    return most, f"the model has only {most} {things} to divide among ranks"


def keep_share(model: Decoder, peers: ops.Peers) -> None:
    unknown = set()
    for branch in list(_branches(model)):
        if not _is_known(branch):
            unknown.add(type(branch).__name__)
        elif isinstance(branch, Mlp):
            _share_mlp(branch, peers)
        elif isinstance(branch, MoE):
            _share_experts(branch, peers)
        else:
            _share_attention(branch, peers)
    for name in sorted(unknown):
        logger.warning("%s has layers of its own, so every rank holds and runs all of it.", name)
    for bias in model.modules():
        if isinstance(bias, HeadBias):
            _keep(bias, "weight", columns=_heads(bias.attention, peers)[peers.rank])
    _share_vocabulary(model, peers)


def _branches(model: Decoder) -> Iterator[Branch]:
    return (module for module in model.modules() if isinstance(module, Branch))


def _is_known(branch: Branch) -> bool:
    """Other weights, or other kinds of layer, may mix what the heads or the features compute."""
    known = next(parts for kind, parts in WEIGHTED_PARTS.items() if isinstance(branch, kind))
    if {name.partition(".")[0] for name, _ in branch.named_parameters()} != known:
        return False
    return all(type(branch.get_submodule(name)) in (Linear, Experts, Norm) for name in known)


def _heads(op: ops.Attention, peers: ops.Peers) -> list[range]:
    """Queries stay with their keys. With too few KV heads, several ranks hold the same one."""
    return divide(range(op.heads), peers.size, op.heads // op.kv_heads)


def _share_attention(attention: AnyAttention, peers: ops.Peers) -> None:
    op = attention.attend.op
    shares, group = _heads(op, peers), op.heads // op.kv_heads
    heads = shares[peers.rank]
    kv_heads = range(heads[0] // group, heads[-1] // group + 1)
    slopes = op.alibi_slopes and op.alibi_slopes[heads.start : heads.stop]
    attention.attend.op = replace(op, heads=len(heads), kv_heads=len(kv_heads), alibi_slopes=slopes)

    def features(run: range) -> range:
        return range(run.start * op.head_dim, run.stop * op.head_dim)

    for name in PROJECTIONS:
        if isinstance(layer := getattr(attention, name, None), Linear):
            _keep_outputs(layer, [features(heads if role == "q" else kv_heads) for role in name])
    attention.out = _closing(attention.out, list(map(features, shares)), peers)


def _share_mlp(mlp: Mlp, peers: ops.Peers) -> None:
    shares = _features(mlp.down.op.in_features, quantization_of(mlp.down.op, "weight"), peers)
    _keep_outputs(mlp.up, [shares[peers.rank]] * len(mlp.up.splits))
    mlp.down = _closing(mlp.down, shares, peers)


def _share_experts(moe: MoE, peers: ops.Peers) -> None:
    """Each rank has a part of every expert, so the ranks' work is even whatever the routing."""
    layer, op = moe.experts, moe.experts.op
    whole = quantization_of(op, "down")
    mine, halves = _features(op.inner, whole, peers)[peers.rank], 2 * op.experts
    _keep(layer, "up", rows=_within([op.inner] * halves, [mine] * halves))
    _keep(layer, "down", columns=mine)
    facts: dict[str, Any] = {"down_quantization": narrowed(whole, mine)} if whole else {}
    layer.op = replace(op, inner=len(mine), **facts)
    moe.experts = ShardedExperts(layer, Collective(ops.AllReduce(peers=peers)))


def _share_vocabulary(model: Decoder, peers: ops.Peers) -> None:
    shares = _features(model.vocab_size, None, peers)
    mine = shares[peers.rank]
    if type(getattr(model, "head", None)) is Linear:  # only the first stage has these
        _keep_outputs(model.head, [mine])
        model.head = ShardedHead(model.head, _gather(shares, peers), ShardedLookup(mine, peers))
    if type(model.embedding) is Embedding:
        _keep(model.embedding, "weight", rows=(mine,))
        model.embedding = ShardedEmbedding(model.embedding, ShardedLookup(mine, peers))


def _features(count: int, of: ops.Quantization | None, peers: ops.Peers) -> list[range]:
    """Kernels work, and round their inputs, in runs that divide the least group."""
    return divide(range(count), peers.size, of.group_size if of else LEAST_GROUP, LEAST_GROUP)


def _closing(layer: Linear, inputs: list[range], peers: ops.Peers) -> Linear:
    """The projection that ends a branch, where each rank has computed one run of its `inputs`."""
    whole, mine = quantization_of(layer.op, "weight"), inputs[peers.rank]
    if whole and not all(narrowed(whole, run) for run in inputs):
        # Its groups reach across ranks, as act-order's do, so it is cut by its outputs instead.
        outputs = _features(layer.op.out_features, None, peers)
        _keep_outputs(layer, [outputs[peers.rank]])
        return ShardedLinear(layer, before=_gather(inputs, peers), after=_gather(outputs, peers))
    _keep(layer, "weight", columns=mine)
    if peers.rank > 0:
        layer.bias = None
    facts: dict[str, Any] = {"quantization": narrowed(whole, mine)} if whole else {}
    layer.op = replace(layer.op, in_features=len(mine), **facts)
    return ShardedLinear(layer, after=Collective(ops.AllReduce(peers=peers)))


def _gather(shares: list[range], peers: ops.Peers) -> Collective:
    return Collective(ops.AllGather(peers=peers, widths=tuple(map(len, shares))))


def _keep_outputs(layer: Linear, runs: list[range]) -> None:
    """One run of each projection that the layer fuses."""
    for kind, _ in list(layer.named_parameters()):
        _keep(layer, kind, rows=_within(layer.splits, runs))
    layer.splits = list(map(len, runs))
    layer.op = replace(layer.op, out_features=sum(layer.splits))


def _within(heights: Sequence[int], runs: Sequence[range]) -> tuple[range, ...]:
    tops = accumulate(heights[:-1], initial=0)
    return joined(range(top + x.start, top + x.stop) for top, x in zip(tops, runs, strict=True))


def _keep(layer: Layer[Any], kind: str, **part: Any) -> None:
    whole = layer.get_parameter(kind)
    layer.shard_specs[kind] = shard = replace(ShardSpec.all_of(whole.shape), **part)
    setattr(layer, kind, nn.Parameter(whole.new_empty(shard.shape[: whole.ndim])))
