"""Where a family's checkpoints keep each parameter."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from polyrail.errors import ModelError
from polyrail.models.layers.basic import Linear
from polyrail.models.shard_spec import ShardSpec

Stored = str | tuple[str, ...]
"""A tuple names the parts of a fused parameter, in the order of its rows."""


@dataclass(frozen=True)
class Part:
    """One stored tensor, which fills `shape[0]` rows of a parameter."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    convert: Callable[[Tensor], Tensor] | None = None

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
    transposed: tuple[str, ...] = ()
    """Layers whose weight is stored as [in_features, out_features]."""
    converted: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For a layer, a function that turns each stored tensor into a parameter of the same shape."""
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

    def bare(self, stored_name: str) -> str:
        """The name without any of the optional prefixes."""
        for prefix in self.prefixes:
            stored_name = stored_name.removeprefix(prefix)
        return stored_name

    def by_bare_name(self, stored_names: Iterable[str]) -> dict[str, str]:
        return {self.bare(name): name for name in stored_names}

    def in_full(self, bare_name: str) -> str:
        """The name that transformers' model uses, where only the head has no prefix."""
        prefix = self.module_prefix or "".join(self.prefixes)
        return bare_name if bare_name.startswith("lm_head.") else prefix + bare_name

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
        transposed = kind == "weight" and pattern in self.transposed
        return [
            Part(name.format(*numbers), (split, *columns), transposed, self.converted.get(pattern))
            for name, split in zip(names, splits, strict=True)
        ]


@dataclass(frozen=True)
class Regrouped:
    """Reorders a fused QKV that is stored in groups, each in `order`, into all q, all k, all v."""

    groups: int
    order: str = "qkv"

    def __call__(self, rows: Tensor) -> Tensor:
        thirds = [self.order.index(letter) for letter in "qkv"]
        by_group: Tensor = rows.unflatten(0, (self.groups, 3, -1))
        return by_group.transpose(0, 1)[thirds].flatten(0, 2)


def as_tuple(stored: Stored) -> tuple[str, ...]:
    return (stored,) if isinstance(stored, str) else stored
