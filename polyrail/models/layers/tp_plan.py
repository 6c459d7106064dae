"""How a module declares, in its `tp_plan`, the way that tensor parallelism shards it.

A plan names all of the module's children that have weights. Its first projections are column
parallel and its last is row parallel, so that the ranks need one all-reduce for the module.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ShardByHeads:
    attention: str
    """The `Attention` layer, whose op says how many heads there are."""
    column_parallel: Mapping[str, str]
    """For each projection, a letter for each output that it fuses: "q", "k" or "v"."""
    row_parallel: str
    replicated: tuple[str, ...] = ()

    @property
    def weighted_children(self) -> set[str]:
        return {*self.column_parallel, self.row_parallel, *self.replicated}


@dataclass(frozen=True, kw_only=True)
class ShardByFeatures:
    column_parallel: str
    row_parallel: str

    @property
    def weighted_children(self) -> set[str]:
        return {self.column_parallel, self.row_parallel}


@dataclass(frozen=True, kw_only=True)
class ShardEachExpert:
    """Each rank has some features of every expert, so the work is even whatever the routing."""

    experts: str
    replicated: tuple[str, ...] = ()

    @property
    def weighted_children(self) -> set[str]:
        return {self.experts, *self.replicated}


TpPlan = ShardByHeads | ShardByFeatures | ShardEachExpert
