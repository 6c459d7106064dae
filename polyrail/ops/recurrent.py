"""Ops that keep a state for each sequence, in place of a KV cache that grows with it.

A state is never changed in place. A step reads one slot of the state cache for each sequence, and
writes other slots after the tokens that the scheduler has picked. So a fork or a prefix hit only
shares a slot, a rejected draft only drops one, and a step can safely be run twice.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from polyrail.ops.attention import AttentionMetadata
from polyrail.ops.base import Op

NO_STATE = -1
"""As a source, the state of zeros that a sequence starts from. As a target, no slot."""
CHUNK_TOKENS = 32
"""The references take this many tokens in a few matmuls, and training keeps a state for each."""
UNIT_LENGTH_EPS = 1e-6

Advance = Callable[..., tuple[Tensor, Tensor]]
"""Takes states and [sequences, tokens, ...] inputs, and returns the outputs and the new states."""


@dataclass(frozen=True, kw_only=True)
class Recurrent(Op):
    """A call's `states` are float32 [slots, state_size], or None if it is given whole sequences.

    Only the op knows the layout within a slot. Its `rows` have `state_sources` and `state_targets`.
    """

    # The references read the slots on the host to choose their shapes.
    capturable = False

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape)

    def _scan(
        self,
        advance: Advance,
        inputs: Sequence[Tensor],
        states: Tensor | None,
        rows: AttentionMetadata,
    ) -> Tensor:
        """Runs `advance` over each sequence a chunk at a time, batching chunks of one length."""
        device, starts = inputs[0].device, rows.host_query_starts
        sources, targets = [NO_STATE] * (len(starts) - 1), [NO_STATE] * starts[-1]
        if states is not None:
            assert rows.state_sources is not None and rows.state_targets is not None  # noqa: PT018
            sources, targets = rows.state_sources.tolist(), rows.state_targets.tolist()
        zeros = torch.zeros(self.state_shape, device=device)
        current = [
            zeros if states is None or slot == NO_STATE else states[slot].view_as(zeros)
            for slot in sources
        ]
        batches = list(_batches_of_chunks(starts, targets))
        # One gather serves all chunks, since each one's backward pass would fill a whole gradient.
        order = [row for batch in batches for chunk in batch.values() for row in chunk]
        sizes = [sum(map(len, batch.values())) for batch in batches]
        gathered = torch.tensor(order, device=device)
        outputs = []
        pieces = (one.float()[gathered].split(sizes) for one in inputs)
        for batch, *given in zip(batches, *pieces, strict=True):
            before = torch.stack([current[sequence] for sequence in batch])
            output, after = advance(before, *(one.unflatten(0, (len(batch), -1)) for one in given))
            outputs.append(output.flatten(0, 1))
            for (sequence, chunk), state in zip(batch.items(), after.unbind(), strict=True):
                current[sequence] = state
                if states is not None and targets[chunk[-1]] != NO_STATE:
                    states[targets[chunk[-1]]] = state.flatten()
        return torch.cat(outputs)[gathered.argsort()]


@dataclass(frozen=True, kw_only=True)
class CausalConv(Recurrent):
    """A depthwise convolution over each token and those before it. Its state is those inputs."""

    name = "causal_conv"

    channels: int
    taps: int
    silu: bool = False

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor | None,
        rows: AttentionMetadata,
    ) -> Tensor:
        """[tokens, channels] -> the same shape.

        Before packing, `weight` is float32 [channels, taps], and its last tap is the token's own.
        """

        def advance(earlier: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
            both = torch.cat([earlier, new], dim=1)
            return (both.unfold(1, self.taps, 1) * weight).sum(-1), both[:, new.shape[1] :]

        y = self._scan(advance, [x], states, rows)
        y = y if bias is None else y + bias
        return (functional.silu(y) if self.silu else y).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class LinearRecurrence(Recurrent):
    """Keeps a matrix for each head. A token decays it, adds an outer product, and then reads it.

    A token's time step is `softplus(dt + dt_bias)`, and its decay `exp(-exp(a_log) * time step)`.
    `dt` is [tokens, heads]. The parameters are float32 [heads].
    """

    heads: int
    groups: int
    """Consecutive heads share their queries and keys, in this many groups."""
    key_dim: int
    value_dim: int

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim

    def _by_head(self, keys: Tensor) -> Tensor:
        by_group: Tensor = keys.float().unflatten(1, (self.groups, 1, self.key_dim))
        return by_group.expand(-1, -1, self.heads // self.groups, -1).flatten(1, 2)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(LinearRecurrence):
    """Gated DeltaNet. A token writes the difference between its value and what its key now reads.

    Queries and keys are scaled to unit length, and queries then by `key_dim ** -0.5`.
    """

    name = "gated_delta_rule"

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor | None,
        rows: AttentionMetadata,
    ) -> Tensor:
        """`q` and `k` are [tokens, groups * key_dim]. `v` and the result have `heads * value_dim`.

        The sigmoid of `beta`, which is [tokens, heads], weighs each write.
        """
        q, k = (_unit_length(self._by_head(x)) for x in (q, k))
        log_decays = -a_log.float().exp() * functional.softplus(dt.float() + dt_bias)
        values, strengths = v.unflatten(1, (self.heads, -1)), beta.float().sigmoid()[..., None]
        inputs = q * self.key_dim**-0.5, k, values, log_decays, strengths
        return self._scan(_advance_matrices, inputs, states, rows).flatten(1).to(v.dtype)


@dataclass(frozen=True, kw_only=True)
class SelectiveScan(LinearRecurrence):
    """Mamba2. Its C, B and x are the queries, keys and values, and the time step weighs a write."""

    name = "selective_scan"

    min_time_step: float = 0
    max_time_step: float = math.inf

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        skip: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        states: Tensor | None,
        rows: AttentionMetadata,
    ) -> Tensor:
        """Shapes are as for `GatedDeltaRule`. The values times `skip`, Mamba's D, are added."""
        steps = functional.softplus(dt.float() + dt_bias)
        steps = steps.clamp(self.min_time_step, self.max_time_step)
        values, log_decays = v.float().unflatten(1, (self.heads, -1)), -a_log.float().exp() * steps
        inputs = self._by_head(q), self._by_head(k), values * steps[..., None], log_decays
        y = self._scan(_advance_matrices, inputs, states, rows)
        y = y + values * skip[:, None]
        return y.flatten(1).to(v.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


def _advance_matrices(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk of a linear recurrence as matmuls. With write strengths, it is the delta rule."""
    q, k, writes, log_decays, *strengths = (one.transpose(1, 2) for one in inputs)
    length = q.shape[2]
    # between[t, s] is the decay from token s to token t. Each is summed by itself, because the
    # difference of two long sums would lose digits.
    between = log_decays[..., None].expand(-1, -1, -1, length).tril(-1).cumsum(2).exp().tril()
    from_start = log_decays.cumsum(2).exp()[..., None]
    if strengths:
        # Each write depends on the earlier ones of its chunk, which makes a triangular system.
        (beta,) = strengths
        writes = beta * (writes - from_start * (k @ state))
        if length > 1:
            overlaps = (beta * between * (k @ k.mT)).tril(-1)
            writes = torch.linalg.solve_triangular(
                overlaps, writes, upper=False, unitriangular=True
            )
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ writes
    state = from_start[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ writes
    return output.transpose(1, 2), state


def _batches_of_chunks(starts: list[int], targets: list[int]) -> Iterator[dict[int, range]]:
    """Yields chunks of one length by their sequences. Each sequence's chunks come in order."""

    def chunks(start: int, end: int) -> Iterator[range]:
        for row in range(start, end):
            if row + 1 in (end, start + CHUNK_TOKENS) or targets[row] != NO_STATE:
                yield range(start, start := row + 1)

    for one_of_each in zip_longest(*(chunks(*span) for span in pairwise(starts))):
        by_length: dict[int, dict[int, range]] = defaultdict(dict)
        for sequence, chunk in enumerate(one_of_each):
            if chunk:
                by_length[len(chunk)][sequence] = chunk
        yield from by_length.values()
