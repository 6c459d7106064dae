"""The layers that hold an op and its parameters. Everything else in a model is wiring."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.cache_spec import CacheSpec
from polyrail.models.shard_spec import ShardSpec

OpT = TypeVar("OpT", bound=ops.Op)


class Layer(nn.Module, Generic[OpT]):
    """A module that runs one op. Loading replaces the reference `op` with the device's kernel."""

    initial_values: ClassVar[Mapping[str, float]] = {"bias": 0}
    """For training from scratch: the parameters that start as constants, and not at random."""

    def __init__(self, op: OpT) -> None:
        super().__init__()
        self.op = op
        self.shard_specs: dict[str, ShardSpec] = {}
        """For each sharded parameter, which shard this rank holds."""

    @property
    def parameter_dtype(self) -> torch.dtype:
        return self.op.dtype


class Fused(Layer[OpT]):
    """A layer whose parameters' rows divide into `splits`, each of which is sharded by itself."""

    splits: list[int]

    def resize(self, splits: list[int]) -> None:
        """Is called once the parameters have been cut to these sizes."""
        self.splits = splits


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Embedding(Layer[ops.Embed]):
    def __init__(self, entries: int, width: int, offset: int = 0) -> None:
        """The table starts with `offset` unused rows, as OPT's and BART's positions do."""
        super().__init__(ops.Embed())
        self.offset = offset
        self.weight = parameter(offset + entries, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.op(ids, self.weight[self.offset :])


class HeadBias(Embedding):
    """A table with a column for each attention head, such as T5's relative position bias."""

    def __init__(self, entries: int, attention: ops.Attention) -> None:
        super().__init__(entries, attention.heads)
        self.attention = attention


class Linear(Fused[ops.Linear]):
    """One projection, or several fused ones of the same input, with the widths `splits`."""

    quantizable = True
    adapted_forward: "Callable[[Linear, Tensor], Tensor] | None" = None
    """Takes the place of `forward` in a step whose requests name adapters."""

    def __init__(
        self, width: int, splits: Sequence[int], bias: bool, then: ops.Activation | None = None
    ) -> None:
        super().__init__(ops.Linear(in_features=width, out_features=sum(splits), activation=then))
        self.splits = list(splits)
        self.weight = parameter(sum(splits), width)
        self.bias = parameter(sum(splits)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.adapted_forward is not None:
            return self.adapted_forward(self, x)
        return self.op(x, self.weight, self.bias)

    def before_activation(self, x: Tensor) -> Tensor:
        multiply = self.op.before_activation if self.op.activation else self.op
        return multiply(x, self.weight, self.bias)

    def resize(self, splits: list[int]) -> None:
        self.splits, self.op = splits, replace(self.op, out_features=sum(splits))

    def parts(self, x: Tensor) -> Sequence[Tensor]:
        return self.forward(x).split_with_sizes(self.splits, dim=1)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.op.lookup(ids, self.weight)


class QuantizedEmbedding(Linear):
    """An embedding table that is stored quantised. Only a linear op can look up such rows."""

    def forward(self, x: Tensor) -> Tensor:
        return self.lookup(x)


class GateLinear(Linear):
    """A narrow projection whose few outputs each steer many values, so it is never quantised."""

    quantizable = False


class Experts(Layer[ops.Experts]):
    initial_values: ClassVar = {"up_bias": 0, "down_bias": 0}

    def __init__(self, op: ops.Experts) -> None:
        super().__init__(op)
        self.up = parameter(op.experts * op.up_rows, op.width)
        self.down = parameter(op.experts * op.width, op.inner)
        self.up_bias = parameter(op.experts * op.up_rows) if op.biased else None
        self.down_bias = parameter(op.experts * op.width) if op.biased else None

    def forward(self, x: Tensor, scores: Tensor, ids: Tensor | None = None) -> Tensor:
        """With `ids`, the scores are the routing weights of those experts."""
        if ids is None:
            return self.op(x, scores, self.up, self.down)
        return self.op.apply(x, scores, ids, self.up, self.down, self.up_bias, self.down_bias)


class Norm(Layer[ops.Norm]):
    initial_values: ClassVar = {"weight": 1, "bias": 0}

    def __init__(self, kind: Literal["rms", "layer"], width: int, eps: float) -> None:
        super().__init__(ops.Norm(kind=kind, width=width, eps=eps))
        self.weight = parameter(width)
        self.bias = parameter(width) if kind == "layer" else None

    @property
    def parameter_dtype(self) -> torch.dtype:
        # A norm's weights are few, and Gemma's `1 + weight` would lose most digits in 16 bits.
        return self.op.activation_dtype

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.op(x, residual, self.weight, self.bias)

    def of(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns only the normalised values, for callers that do not need the new residual."""
        return self.forward(x, residual)[0]


class GroupedNorm(Fused[ops.GroupedNorm]):
    """Its weight has `weight_size` values: one group's for all groups, a whole row's, or none."""

    initial_values: ClassVar = {"weight": 1}

    def __init__(self, op: ops.GroupedNorm, weight_size: int) -> None:
        super().__init__(op)
        self.splits = [weight_size]
        self.weight = parameter(weight_size) if weight_size else None

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.op(x, gate, self.weight)


def head_norm(head_dim: int, eps: float, weighted: bool = True) -> GroupedNorm:
    return GroupedNorm(ops.GroupedNorm(group_size=head_dim, eps=eps), head_dim if weighted else 0)


class Gate(Layer[ops.Gate]):
    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__(ops.Gate(sigmoid=sigmoid))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.op(x, gate)


class Concat(Layer[ops.Concat]):
    def __init__(self) -> None:
        super().__init__(ops.Concat())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.op(x, y)


class Add(Layer[ops.Add]):
    def __init__(self) -> None:
        super().__init__(ops.Add())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.op(x, y)


class Scale(Layer[ops.Scale]):
    def __init__(self, factor: float = 1, soft_cap: float | None = None) -> None:
        super().__init__(ops.Scale(factor=factor, soft_cap=soft_cap))

    def forward(self, x: Tensor, row_factors: Tensor | None = None) -> Tensor:
        if self.op.factor == 1 and self.op.soft_cap is None and row_factors is None:
            return x
        return self.op(x, row_factors)


class RopeAngles(Layer[ops.RopeAngles]):
    frequencies: Tensor

    def __init__(self, frequencies: Tensor, amplitude: float = 1) -> None:
        super().__init__(ops.RopeAngles(amplitude=amplitude))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, positions: Tensor, stretches: Tensor | None = None) -> Tensor:
        return self.op(positions, self.frequencies, stretches)


class Attention(Layer[ops.Attention]):
    is_kv_shared = False
    """Whether later layers attend to its keys and values too."""

    def __init__(self, op: ops.Attention, cross: bool = False) -> None:
        """With `cross`, the keys and values are those of an encoder's output."""
        super().__init__(op)
        self.cross = cross
        self.sinks = parameter(op.heads) if op.has_sinks else None

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def kv_source(self) -> "Attention":
        """The layer whose keys and values this one attends to."""
        return self

    @property
    def cache_spec(self) -> CacheSpec:
        if self.cross:
            return CacheSpec("cross_attention")
        # A bidirectional prefix is computed in one step, so all of it needs blocks at once.
        if self.op.window is None or self.op.prefixed:
            return CacheSpec("full")
        return CacheSpec("sliding_window", self.op.window)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, batch: Batch
    ) -> Tensor:
        rows = batch.metadata_for(self)
        if self.op.has_sinks:
            rows = replace(rows, sinks=self.sinks)
        if batch.caches is not None and self in batch.caches:
            return self.op.step(q, k, v, angles, batch.caches[self], rows)
        q, k = self.op.turn(q, k, angles)
        if self.is_kv_shared:
            batch.shared_kv[self] = k, v
        return self.op.uncached(q, batch.expanded(k), batch.expanded(v), rows)


class SharedKVAttention(Attention):
    """Attends to the keys and values of an earlier layer, and so adds nothing to the KV cache."""

    def __init__(self, source: Attention) -> None:
        super().__init__(source.op)
        source.is_kv_shared = True
        self._sources = (source,)  # In a tuple, it does not become a submodule as well.

    @property
    def kv_source(self) -> Attention:
        return self._sources[0]

    def forward(self, q: Tensor, angles: Tensor | None, batch: Batch) -> Tensor:  # type: ignore[override]
        q, _ = self.op.turn(q, q[:, : self.op.head_dim], angles)  # RoPE insists on a key
        if batch.caches is None:
            k, v = map(batch.expanded, batch.shared_kv[self.kv_source])
            return self.op.uncached(q, k, v, batch.metadata_for(self))
        return self.op(q, batch.caches[self], batch.metadata_for(self))
