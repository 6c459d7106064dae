"""The tensors in which recurrent layers keep their states. A slot is one row of each."""

import torch
from torch import Tensor, nn

from polyrail.devices import Device
from polyrail.models.decoder import Decoder


class StateCache:
    def __init__(self, model: Decoder, device: Device) -> None:
        self._sizes = {layer: layer.op.state_size for layer in model.recurrent_layers()}
        self._device = device
        self.slot_bytes = sum(self._sizes.values()) * torch.float32.itemsize

    def allocate(self, num_slots: int) -> None:
        self.tensors: dict[nn.Module, Tensor] = {
            layer: self._device.new_cache((num_slots, size), torch.float32)
            for layer, size in self._sizes.items()
        }
        self.nbytes = num_slots * self.slot_bytes
