"""AWQ's scale groups: where a scale can move from one op to the next without changing results."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from polyrail import ops
from polyrail.models.layers.basic import Layer, Linear, Norm
from polyrail.models.layers.blocks import (
    Block,
    Mlp,
    MoE,
    NormedAttention,
    SandwichBlock,
    SelfAttention,
)
from polyrail.quantize.gram import Gram


@dataclass
class ScaleGroup:
    """The op that writes an activation, and the matrices that read it."""

    writers: list[Tensor]
    """Views of parameters, with a row or a number for each channel."""
    readers: list[tuple[str, Tensor]]
    """The matrices to quantise: each a parameter's name in the block, and a view of its rows."""
    norm: str | None = None
    """The writer's name in the block, where it is a norm's weight."""
    float_readers: list[Tensor] = field(default_factory=list)
    heads: ops.Attention | None = None
    """The attention between writer and readers, where several query heads read one KV head."""

    def __post_init__(self) -> None:
        weight = self.readers[0][1]
        self.gram = Gram(weight.shape[1], weight.device)
        self.channels = torch.arange(len(self.writers[0]), device=weight.device)
        if (op := self.heads) is not None:
            by_head = self.channels.view(op.kv_heads, 1, op.head_dim)
            self.channels = by_head.expand(-1, op.heads // op.kv_heads, -1).flatten()

    def matrix(self) -> Tensor:
        views = [view for _, view in self.readers]
        return views[0] if len(views) == 1 else torch.cat(views)

    def fold(self, scales: Tensor) -> None:
        for writer in self.writers:
            writer /= scales if writer.ndim == 1 else scales[:, None]
        for reader in (*(view for _, view in self.readers), *self.float_readers):
            reader *= scales[self.channels]


def has_scale_groups(block: nn.Module) -> bool:
    return (
        isinstance(block, Block)
        and type(block) in (Block, SandwichBlock)
        and block.cross is None
        and isinstance(block.attention, SelfAttention | NormedAttention)
        and (isinstance(block.mlp, MoE) or _is_gated(block.mlp))
    )


def matrix_names(block: Block) -> list[str]:
    """The matrices to quantise. A router is left out: it is tiny, and errors change the routing."""
    matrices = [name for name, parameter in block.named_parameters() if parameter.ndim == 2]
    return [name for name in matrices if name != "mlp.router.weight"]


@contextmanager
def collecting_statistics(block: Block) -> Iterator[list[ScaleGroup]]:
    """Yields the block's scale groups, and adds their inputs to their Gram matrices meanwhile."""
    with ExitStack() as observers:
        yield [*_of_attention(block, observers), *_of_mlp(block, observers)]


def _is_gated(mlp: nn.Module) -> bool:
    return isinstance(mlp, Mlp) and len(mlp.up.splits) == 2


def _of_attention(block: Block, observers: ExitStack) -> list[ScaleGroup]:
    attention = block.attention
    assert isinstance(attention, SelfAttention | NormedAttention)
    names = ("qkv",) if isinstance(attention, SelfAttention) else ("q", "k", "v")
    projections: list[Linear] = [getattr(attention, name) for name in names]
    readers = [_reader(block, f"attention.{name}.weight") for name in names]
    entry = ScaleGroup(_of_norm(block.attention_norm), readers, "attention_norm.weight")
    values = _last_split(projections[-1])
    mixed = ScaleGroup(values, [_reader(block, "attention.out.weight")], heads=attention.attend.op)
    _observe(observers, projections[0], _ObservedLinear, gram=entry.gram)
    _observe(observers, attention.out, _ObservedLinear, gram=mixed.gram)
    return [entry, mixed]


def _of_mlp(block: Block, observers: ExitStack) -> list[ScaleGroup]:
    mlp, norm = block.mlp, _of_norm(block.mlp_norm)
    if isinstance(mlp, Mlp):
        entry = ScaleGroup(norm, [_reader(block, "mlp.up.weight")], "mlp_norm.weight")
        inner = ScaleGroup(_last_split(mlp.up), [_reader(block, "mlp.down.weight")])
        _observe(observers, mlp.up, _ObservedLinear, gram=entry.gram)
        _observe(observers, mlp.down, _ObservedLinear, gram=inner.gram)
        return [entry, inner]
    assert isinstance(mlp, MoE)
    experts, count = mlp.experts, mlp.experts.op.experts
    readers = [_reader(block, "mlp.experts.up")]
    entry = ScaleGroup(norm, readers, "mlp_norm.weight", float_readers=[mlp.router.weight])
    inners = [
        ScaleGroup([up[len(up) // 2 :]], [("mlp.experts.down", down)])
        for up, down in zip(experts.up.chunk(count), experts.down.chunk(count), strict=True)
    ]
    _observe(observers, mlp.router, _ObservedLinear, gram=entry.gram)
    _observe(observers, experts, _ObservedExperts, grams=[inner.gram for inner in inners])
    return [entry, *inners]


def _reader(block: Block, name: str) -> tuple[str, Tensor]:
    return name, block.get_parameter(name)


def _of_norm(norm: Norm) -> list[Tensor]:
    return list(norm.parameters())


def _last_split(layer: Linear) -> list[Tensor]:
    """The rows of V in a fused QKV, or of the up projection in a gated MLP. Both act linearly."""
    return [parameter[-layer.splits[-1] :] for parameter in layer.parameters()]


def _observe(
    observers: ExitStack, layer: Layer[Any], observed_op: Callable[..., ops.Op], **grams: Any
) -> None:
    observers.callback(setattr, layer, "op", layer.op)
    layer.op = observed_op(**vars(layer.op), **grams)


@dataclass(frozen=True, kw_only=True)
class _ObservedLinear(ops.Linear):
    gram: Gram

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.gram.add(x)
        return super().__call__(x, weight, bias)


@dataclass(frozen=True, kw_only=True)
class _ObservedExperts(ops.Experts):
    grams: list[Gram]

    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        _, ids = self.route(scores)
        for expert, (gram, its_up) in enumerate(
            zip(self.grams, up.chunk(self.experts), strict=True)
        ):
            gram.add(self.activation(functional.linear(x[(ids == expert).any(1)], its_up)))
        return super().__call__(x, scores, up, down)
