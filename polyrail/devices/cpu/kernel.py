"""What the ops that the C++ kernels serve have in common."""

from typing import Any

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.native import Native


class Kernel(ops.Op):
    @property
    def native(self) -> Native:
        native: Native = self.device.native
        return native

    @property
    def provider(self) -> str:
        return self.native.build

    def indices(self, *shape: int) -> Tensor:
        return self.native.output(*shape).view(torch.int32)

    def call(self, name: str, *arguments: Any) -> None:
        self.native.call(name, *arguments)
