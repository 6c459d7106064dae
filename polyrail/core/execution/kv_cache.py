"""The KV cache's tensors: which layers form a cache group, and which of them share a tensor.

A block belongs to one group at a time, so the groups can share their tensors. The first layer of
every group uses the first tensor, the second layers use the second, and so on.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import nn

from polyrail import ops
from polyrail.devices import Device
from polyrail.models.cache_spec import CacheSpec
from polyrail.models.decoder import Decoder
from polyrail.models.legacy_forward import may_assume_one_block_table

FULL, CROSS = CacheSpec("full"), CacheSpec("cross_attention")
MAX_PADDING = 0.1
"""The share of the cache that may go unused because some groups have fewer layers than others."""


def plan_cache_groups(
    model: Decoder, registry: ops.OpRegistry, context_length: int, block_size: int, int8: bool
) -> tuple[CacheSpec, ...]:
    """Takes the whole skeleton, before sharding, so that every rank plans the same groups."""
    layers = [one for block in model.cached_layers() for one in block if one.kv_source is one]
    if not layers:  # The blocks then hold nothing, but still identify prefixes.
        return (FULL,)
    specs = [FULL if one.cache_spec.window >= context_length else one.cache_spec for one in layers]
    counts = Counter(spec for spec in specs if spec != CROSS)
    cross = (CROSS,) if CROSS in specs else ()
    if len(counts) > 1:
        trial = registry.silent_copy()
        paged = {replace(layer.op, block_size=block_size, int8_cache=int8) for layer in layers}
        # Different kernels cannot share a tensor, so then groups would save nothing.
        if len({_layout(trial.bind(op)) for op in paged}) > 1 or may_assume_one_block_table(model):
            return FULL, *cross

    def padding(size: int) -> float:
        return sum(-count % size for count in counts.values()) / counts.total()

    # Larger groups mean fewer block tables to keep.
    size = max(size for size in range(1, min(counts.values()) + 1) if padding(size) <= MAX_PADDING)
    kinds = sorted(counts, key=lambda spec: spec.window)
    return *(spec for spec in kinds for _ in range(math.ceil(counts[spec] / size))), *cross


class KVCache:
    def __init__(
        self,
        model: Decoder,
        groups: tuple[CacheSpec, ...],
        block_size: int,
        device: Device,
        has_spare: bool,
    ) -> None:
        """A spare block, after those of the pool, takes what the padding of a batch writes."""
        self.groups, self.num_spares, self._device = groups, int(has_spare), device
        self.group_of_layer: dict[nn.Module, int] = {}
        """The group of each self-attention layer that is not in the first."""
        self._tensor_keys: dict[nn.Module, Hashable] = {}
        self._ops: dict[Hashable, ops.Attention] = {}
        taken: Counter[tuple[int, Hashable]] = Counter()
        readers = [layer for block in model.cached_layers() for layer in block]
        layers = [layer for layer in readers if layer.kv_source is layer]
        for layer in layers:
            spec = layer.cache_spec if layer.cache_spec in groups else FULL
            layout = _layout(layer.op)
            _, group = min((taken[at, layout], at) for at, one in enumerate(groups) if one == spec)
            self._tensor_keys[layer] = key = layout, taken[group, layout]
            self._ops[key] = layer.op
            taken[group, layout] += 1
            if group > 0 and spec != CROSS:
                self.group_of_layer[layer] = group
        for layer in readers:
            self._tensor_keys[layer] = self._tensor_keys[layer.kv_source]
            if layer.kv_source in self.group_of_layer:
                self.group_of_layer[layer] = self.group_of_layer[layer.kv_source]

        self.is_prefix_lm, self.block_size = any(one.op.prefixed for one in layers), block_size
        self.num_self_groups = len(groups) - groups.count(CROSS)
        self.block_bytes = self.num_self_groups * sum(map(_block_bytes, self._ops.values()))
        """The size of a block as users count them: `block_size` tokens in every group."""
        in_use = sum(_block_bytes(layer.op) for layer in layers if layer.cache_spec != CROSS)
        self.bytes_per_token = in_use // self.block_size

    def allocate(self, num_blocks: int) -> None:
        """Takes the number of blocks as users count them."""
        self.num_blocks = num_blocks * self.num_self_groups
        size, new_cache = self.num_blocks + self.num_spares, self._device.new_cache
        self.unique_tensors = {
            key: new_cache(op.cache_shape(size), op.cache_dtype) for key, op in self._ops.items()
        }
        self.tensors = {layer: self.unique_tensors[key] for layer, key in self._tensor_keys.items()}
        self.nbytes = sum(tensor.nbytes for tensor in self.unique_tensors.values())

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = self._device.upload(list(zip(*copies, strict=True)), torch.int32)
        for key, op in self._ops.items():
            op.copy_blocks(self.unique_tensors[key], sources, targets)


def _layout(op: ops.Attention) -> tuple[object, ...]:
    return type(op), op.cache_shape(1), op.cache_dtype


def _block_bytes(op: ops.Attention) -> int:
    return math.prod(op.cache_shape(1)) * op.cache_dtype.itemsize
