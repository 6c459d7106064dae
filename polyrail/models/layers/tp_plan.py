"""How a module declares, in its `tp_plan`, the way that tensor parallelism shards it.

A plan names all of the module's children that have weights, except those with plans of their own.
A child may be None. Its first projections are column
parallel and its last is row parallel, so that the ranks need one all-reduce for the module.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ShardByHeads:
    attention: str
    """The `Attention` or `Recurrence` layer, whose op says how many heads there are."""
    column_parallel: Mapping[str, str]
    """For each projection, a letter for each output that it fuses.

    An output has rows for each head if its letter is "q" or "h". It has rows for each KV head, or
    group of heads, if its letter is "k", "v" or "g".
    """
    row_parallel: str
    replicated: tuple[str, ...] = ()
    norm_by_groups: str | None = None
    """A `GroupedNorm` over each group of heads. Ranks that split a group must gather its input."""

    @property
    def weighted_children(self) -> set[str]:
        norm = [self.norm_by_groups] if self.norm_by_groups else []
        return {self.attention, *self.column_parallel, self.row_parallel, *self.replicated, *norm}


@dataclass(frozen=True, kw_only=True)
class ShardByFeatures:
    column_parallel: str
    row_parallel: str
    between: tuple[str, ...] = ()
    """Layers between the two that treat each feature by itself."""

    @property
    def weighted_children(self) -> set[str]:
        return {self.column_parallel, self.row_parallel, *self.between}


@dataclass(frozen=True, kw_only=True)
class ShardEachExpert:
    """Each rank has some features of every expert, so the work is even whatever the routing."""

    experts: str
    replicated: tuple[str, ...] = ()

    @property
    def weighted_children(self) -> set[str]:
        return {self.experts, *self.replicated}


TpPlan = ShardByHeads | ShardByFeatures | ShardEachExpert
