"""Where a family's checkpoints keep each parameter."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from polyrail.errors import ModelError
from polyrail.models.layers.basic import Linear
from polyrail.models.shard_spec import ShardSpec

Stored = str | tuple[str, ...]
"""A tuple names the parts of a fused parameter, in the order of its rows."""


@dataclass(frozen=True)
class Stacked:
    """A parameter that is stored with one more dimension, as a stack of pieces of `height` rows."""

    height: int
    transposed: bool = False
    """Whether each piece is stored as [columns, rows]."""
    interleaved: bool = False
    """Whether the rows of a piece's two halves alternate."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        piece = self.height, *shape[1:]
        return shape[0] // self.height, *(piece[::-1] if self.transposed else piece)

    def unstack(self, stored: Tensor) -> Tensor:
        pieces = stored.mT if self.transposed else stored
        if self.interleaved:
            pieces = torch.cat([pieces[:, 0::2], pieces[:, 1::2]], dim=1)
        return pieces.flatten(0, 1)

    def stack(self, rows: Tensor) -> Tensor:
        pieces: Tensor = rows.unflatten(0, (-1, self.height))
        if self.interleaved:
            pieces = torch.stack(pieces.chunk(2, dim=1), dim=2).flatten(1, 2)
        return pieces.mT if self.transposed else pieces


@dataclass(frozen=True)
class ConvKernel(Stacked):
    """A convolution whose stride is its size, and which is therefore a linear layer of patches."""

    height: int = 1
    size: tuple[int, ...] = ()
    """The stored dimensions after the outputs: the channels, and the extent of a patch."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], *self.size

    def unstack(self, stored: Tensor) -> Tensor:
        return stored.flatten(1)

    def stack(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), *self.size)


@dataclass(frozen=True)
class Part:
    """One stored tensor, which fills `shape[0]` rows of a parameter."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    convert: Callable[[Tensor], Tensor] | None = None
    stacked: Stacked | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.stacked:
            return self.stacked.stored_shape(self.shape)
        return self.shape[::-1] if self.transposed else self.shape

    def unconverted(self, stored: Tensor) -> Tensor:
        """The stored tensor in this part's shape, as `convert` takes it."""
        if self.stacked:
            stored = self.stacked.unstack(stored.reshape(self.stored_shape))
        return stored.T if self.transposed else stored.reshape(self.shape)

    def stored_shard(self, shard: ShardSpec) -> ShardSpec | None:
        """The stored rows that become `shard`, or None if `convert` does more than reorder."""
        if self.convert is None:
            return shard
        numbers = torch.arange(self.shape[0], dtype=torch.float64)
        moved = self.convert(numbers.clone()[:, None]).double().flatten()
        if not torch.equal(moved.sort().values, numbers):
            return None
        rows = moved[shard.row_numbers()].long()
        runs = rows.tensor_split((rows.diff() != 1).nonzero().flatten() + 1)
        return replace(shard, rows=tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs))


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Maps the model's module paths to a checkpoint's names. In both, `{}` is a block's index."""

    layers: Mapping[str, Stored]
    """For layers whose parameters are stored as `NAME.weight` and `NAME.bias`."""
    parameters: Mapping[str, Stored] = field(default_factory=dict)
    """Full tensor names for parameters that are stored otherwise. Fused parts have equal sizes."""
    prefixes: tuple[str, ...] = ()
    """Some checkpoints put these before their names, in this order, and some do not."""
    module_prefix: str | None = None
    """The prefix of transformers' module names, if it is not all of `prefixes` joined."""
    unprefixed: tuple[str, ...] = ("lm_head.",)
    """The starts of the names that transformers' model does not prefix."""
    transposed: tuple[str, ...] = ()
    """Layers whose weight is stored as [in_features, out_features]."""
    converted: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For a layer, a function that turns each stored tensor into a parameter of the same shape."""
    stacked: Mapping[str, Stacked] = field(default_factory=dict)
    """By the parameter's name: those that are stored with one more dimension."""
    splits_in_each: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For a fused layer: how many of its outputs each stored tensor holds, if not one each."""
    if_stored: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Arguments for `but`, which apply if a checkpoint has a tensor matching a shell pattern."""
    embedding_copies: tuple[str, ...] = ()
    """Other names under which the embedding may be stored, instead or as well."""
    zero_if_absent: tuple[str, ...] = ()
    """Stored tensors that a checkpoint may leave out."""
    ignored: tuple[str, ...] = ()
    """Shell patterns of stored tensors that the model does not need."""

    def but(self, **changes: Any) -> Self:
        """A copy in which the given mappings are updated, and other fields replaced."""
        for name, change in changes.items():
            if isinstance(change, Mapping):
                changes[name] = {**getattr(self, name), **change}
        return replace(self, **changes)

    def for_checkpoint(self, stored_names: Iterable[str]) -> Self:
        names, bare = self, self.by_bare_name(stored_names)
        for pattern, changes in self.if_stored.items():
            if any(fnmatchcase(name, pattern) for name in bare):
                names = names.but(**changes)
        return names

    def bare(self, stored_name: str) -> str:
        """The name without any of the optional prefixes."""
        for prefix in self.prefixes:
            stored_name = stored_name.removeprefix(prefix)
        return stored_name

    def ignores(self, bare_name: str) -> bool:
        return any(fnmatchcase(bare_name, pattern) for pattern in self.ignored)

    def by_bare_name(self, stored_names: Iterable[str]) -> dict[str, str]:
        return {self.bare(name): name for name in stored_names}

    def in_full(self, bare_name: str) -> str:
        """The name that transformers' model uses, where only the head has no prefix."""
        prefix = self.module_prefix or "".join(self.prefixes)
        return bare_name if bare_name.startswith(self.unprefixed) else prefix + bare_name

    def parts(self, model: nn.Module, parameter: str) -> list[Part]:
        """The stored tensors that make up one of the model's parameters, in order."""
        path, _, kind = parameter.rpartition(".")
        pattern, numbers = re.sub(r"\b\d+\b", "{}", path), re.findall(r"\b\d+\b", path)
        layer = model.get_submodule(path)
        rows, *columns = layer.get_parameter(kind).shape
        if whole := self.parameters.get(f"{pattern}.{kind}"):
            names = as_tuple(whole)
            splits = [rows // len(names)] * len(names)
        elif pattern not in self.layers:
            raise ModelError(
                f"The family {type(model).__name__} does not say where checkpoints keep its layer "
                f"{pattern!r}. Add that to its `names`."
            )
        else:
            names = tuple(f"{name}.{kind}" for name in as_tuple(self.layers[pattern]))
            splits = layer.splits if isinstance(layer, Linear) and len(names) > 1 else [rows]
            if counts := self.splits_in_each.get(pattern):
                each = iter(splits)
                splits = [sum(islice(each, count)) for count in counts]
        transposed = kind == "weight" and pattern in self.transposed
        layout = transposed, self.converted.get(pattern), self.stacked.get(f"{pattern}.{kind}")
        return [
            Part(name.format(*numbers), (split, *columns), *layout)
            for name, split in zip(names, splits, strict=True)
        ]


@dataclass(frozen=True)
class Regrouped:
    """Reorders fused projections that are stored in groups, such as into all q, all k, all v."""

    groups: int
    order: str = "qkv"
    """For three projections of one size: their order within a group."""
    sizes: tuple[int, ...] = ()
    """For any others, which are in the right order: each one's rows in a group."""

    def __call__(self, rows: Tensor) -> Tensor:
        by_group: Tensor = rows.unflatten(0, (self.groups, -1))
        if self.sizes:
            pieces = list(by_group.split_with_sizes(self.sizes, dim=1))
        else:
            pieces = [by_group.chunk(3, dim=1)[self.order.index(letter)] for letter in "qkv"]
        return torch.cat([piece.flatten(0, 1) for piece in pieces])


def as_tuple(stored: Stored) -> tuple[str, ...]:
    return (stored,) if isinstance(stored, str) else stored
