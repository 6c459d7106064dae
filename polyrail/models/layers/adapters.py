"""The LoRA adapters that are loaded beside one linear layer, for requests to choose from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polyrail import ops
from polyrail.errors import DeviceError
from polyrail.models.layers.basic import Layer, Linear
from polyrail.models.shard_spec import ShardSpec

RANK_UNIT = 16
"""The op's largest rank grows in these steps, so that few kernels are compiled."""

Factors = tuple[Tensor, Tensor]
"""A as [rank, inputs], and B as [outputs, rank] with the adapter's scale multiplied in."""


@dataclass
class StepSlots:
    """Shared by all layers: the slot of each token's adapter in the step that is running."""

    of_tokens: Tensor | None = None


class Activation(Layer[ops.Activation]):
    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class LayerAdapters(Layer[ops.SegmentedLora]):
    """Keeps its adapters end to end in one tensor, so each takes just its own size."""

    def __init__(
        self, layer: Linear, heights: Sequence[int], slots: StepSlots, registry: ops.OpRegistry
    ) -> None:
        """`heights` are those of the projections that the layer fuses, before any sharding."""
        inputs = layer.op.in_features
        shard = layer.shard_specs.get("weight") or ShardSpec.all_of((sum(heights), inputs))
        self._shards = {at: one for at, one in enumerate(shard.among(heights)) if one.rows}
        splits = tuple(one.shape[0] for one in self._shards.values())
        super().__init__(ops.SegmentedLora(in_features=inputs, splits=splits, max_rank=RANK_UNIT))
        self._registry, self._slots, self._contract = registry, slots, self.op
        self.activation = layer.op.activation and Activation(layer.op.activation)
        self._weights = torch.empty(0, dtype=registry.dtype, device=registry.device.torch_device)
        self._ranks: dict[int, list[int]] = {}
        """By slot, in the order of the weights: the rank for each of this shard's projections."""
        self._check_unfused(layer)

    @property
    def is_empty(self) -> bool:
        return not self._ranks

    def adapted(self, layer: Linear, x: Tensor) -> Tensor:
        slots = self._slots.of_tokens
        assert slots is not None and x.shape[0] == slots.shape[0]  # noqa: PT018
        y = self.before_activation(layer, x, slots)
        return self.activation.forward(y) if self.activation else y

    def before_activation(self, layer: Linear, x: Tensor, slots: Tensor) -> Tensor:
        return self.op(layer.before_activation(x), x, slots, self._table, self._weights)

    def add(self, slot: int, by_projection: dict[int, Factors]) -> None:
        pieces, ranks = [self._weights], []
        for at, shard in self._shards.items():
            ranks.append(len(by_projection[at][0]) if at in by_projection else 0)
            if ranks[-1]:
                a, b = by_projection[at]
                kept = a[:, shard.columns.start : shard.columns.stop], b[shard.row_numbers()].T
                pieces += [one.flatten().to(self._weights.device) for one in kept]
        self._weights, self._ranks[slot] = torch.cat(pieces), ranks

    def remove(self, slot: int) -> None:
        if slot in self._ranks:
            sizes = [sum(self._sizes(ranks)) for ranks in self._ranks.values()]
            pieces = zip(self._ranks, self._weights.split(sizes), strict=True)
            kept = [piece for its_slot, piece in pieces if its_slot != slot]
            self._weights = torch.cat([self._weights[:0], *kept])
            del self._ranks[slot]

    def prepare(self, num_slots: int) -> None:
        """Call it after any change to the engine's adapters."""
        table, offset = [[0] * 2 * len(self._shards) for _ in range(num_slots)], 0
        for slot, ranks in self._ranks.items():
            for part, size in enumerate(self._sizes(ranks)):
                table[slot][2 * part : 2 * part + 2] = offset, ranks[part]
                offset += size
        self._table = self._registry.device.upload(table, torch.int32)
        most = max(1, *(max(ranks) for ranks in self._ranks.values()))
        op = self._contract
        self.op = self._registry.bind(replace(op, max_rank=-(-most // RANK_UNIT) * RANK_UNIT))

    def _sizes(self, ranks: list[int]) -> list[int]:
        pairs = zip(ranks, self._contract.splits, strict=True)
        return [rank * (self._contract.in_features + width) for rank, width in pairs]

    def _check_unfused(self, layer: Linear) -> None:
        """A plugin's kernel may pack its weight for a fused gate, and not know of adapters."""
        if not self.activation:
            return
        random = torch.Generator().manual_seed(0)
        x = torch.randn(1, layer.op.in_features, generator=random, device="cpu")
        x = x.to(self._weights.device, self._registry.activation_dtype)
        fused = layer.op(x, layer.weight, layer.bias).float()
        apart = self.activation(layer.before_activation(x)).float()
        if (fused - apart).norm() > 0.1 * fused.norm():
            raise DeviceError(
                f"The {layer.op.provider} kernel for linear layers lacks before_activation, which "
                "adapters for each request need. Give one adapter as lora, to have it merged."
            )
