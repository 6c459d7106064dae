"""The layers that hold an op and its parameters. Everything else in a model is wiring."""

from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.cache_spec import CacheSpec
from polyrail.models.shard_spec import ShardSpec

OpT = TypeVar("OpT", bound=ops.Op)


class Layer(nn.Module, Generic[OpT]):
    """A module that runs one op. Loading replaces the reference `op` with the device's kernel."""

    def __init__(self, op: OpT) -> None:
        super().__init__()
        self.op = op
        self.shard_specs: dict[str, ShardSpec] = {}
        """For each sharded parameter, which shard this rank holds."""

    @property
    def parameter_dtype(self) -> torch.dtype:
        return self.op.dtype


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


class Linear(Layer[ops.Linear]):
    """One projection, or several fused ones of the same input, with the widths `splits`."""

    def __init__(
        self, width: int, splits: Sequence[int], bias: bool, then: ops.Activation | None = None
    ) -> None:
        super().__init__(ops.Linear(in_features=width, out_features=sum(splits), activation=then))
        self.splits = list(splits)
        self.weight = parameter(sum(splits), width)
        self.bias = parameter(sum(splits)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.weight, self.bias)

    def parts(self, x: Tensor) -> Sequence[Tensor]:
        return self.forward(x).split_with_sizes(self.splits, dim=1)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.op.lookup(ids, self.weight)


class Experts(Layer[ops.Experts]):
    def __init__(self, op: ops.Experts) -> None:
        super().__init__(op)
        self.up = parameter(op.experts * 2 * op.inner, op.width)
        self.down = parameter(op.experts * op.width, op.inner)

    def forward(self, x: Tensor, scores: Tensor) -> Tensor:
        return self.op(x, scores, self.up, self.down)


class Norm(Layer[ops.Norm]):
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
    def __init__(self, op: ops.Attention, cross: bool = False) -> None:
        """With `cross`, the keys and values are those of an encoder's output."""
        super().__init__(op)
        self.cross = cross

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
        if batch.caches is None or self not in batch.caches:
            return self.op.uncached(*self.op.turn(q, k, angles), v, batch.rows)
        return self.op.step(q, k, v, angles, batch.caches[self], batch.metadata_for(self))
