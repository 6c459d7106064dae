"""The tensors behind the block pool, and how many blocks they get."""

import math

import torch
from torch import Tensor, nn

from polyrail.core.options import EngineOptions
from polyrail.devices import Device
from polyrail.errors import DeviceError, OptionError
from polyrail.models.layers import Attention


class KvCache:
    def __init__(
        self, model: nn.Module, device: Device, options: EngineOptions, sequence_blocks: int
    ) -> None:
        """`sequence_blocks` is what the longest sequence occupies."""
        self._layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
        self._on = device.torch_device
        self.block_bytes = sum(
            math.prod(layer.op.cache_shape(1)) * layer.op.dtype.itemsize for layer in self._layers
        )
        self.blocks = self._count_blocks(device, options, sequence_blocks)
        # Left uninitialised, so that host memory is only touched as blocks come into use.
        self.tensors: dict[nn.Module, Tensor] = {
            layer: torch.empty(
                layer.op.cache_shape(self.blocks), dtype=layer.op.dtype, device=self._on
            )
            for layer in self._layers
        }

    def copy(self, copies: list[tuple[int, int]]) -> None:
        pairs = torch.tensor(copies, dtype=torch.int32, device=self._on)
        sources, targets = pairs.T.contiguous()
        for layer in self._layers:
            layer.op.copy_blocks(self.tensors[layer], sources, targets)

    def _count_blocks(self, device: Device, options: EngineOptions, sequence_blocks: int) -> int:
        free = device.free_memory()
        if options.num_blocks is not None:
            blocks = options.num_blocks
        elif options.kv_cache_bytes is not None:
            blocks = options.kv_cache_bytes // self.block_bytes
            if blocks == 0:
                raise OptionError(
                    f"kv_cache_memory must hold at least one block, {self.block_bytes} bytes."
                )
        else:
            affordable = int(free * device.cache_share) // self.block_bytes
            blocks = max(1, min(affordable, options.max_batch_size * sequence_blocks))
        if blocks * self.block_bytes > free:
            raise DeviceError(
                f"The KV cache would take {blocks * self.block_bytes / 1e9:.3g} GB, and only "
                f"{free / 1e9:.3g} GB are free. Lower kv_cache_memory or num_blocks."
            )
        return blocks
