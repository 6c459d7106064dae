"""Hands a module's tensors over to our layers, and moves those that it keeps to the device."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from polyrail.models.layers.basic import Layer

LayerT = TypeVar("LayerT", bound=Layer[Any])


def holding(build: Callable[[], LayerT], **tensors: Tensor | None) -> LayerT:
    """Builds a layer whose parameters are these very tensors, until loading packs them."""
    with torch.device("meta"):
        layer = build()
    for name, tensor in tensors.items():
        if tensor is not None:
            setattr(layer, name, nn.Parameter(tensor.detach(), requires_grad=False))
    return layer


def release(part: nn.Module) -> None:
    """Leaves empty parameters, because transformers reads a weight to learn a dtype or a device."""
    for name, parameter in list(part.named_parameters(recurse=False)):
        setattr(part, name, nn.Parameter(parameter.new_empty(0), requires_grad=False))


def release_towers(module: Any, called: Collection[nn.Module]) -> None:
    """Within the text decoder an idle module is kept: it may be an expert that no token chose."""
    needed = {*module.get_decoder().modules(), *called}
    for part in module.modules():
        if part not in needed and needed.isdisjoint(part.modules()):
            release(part)


def move(module: nn.Module, on: torch.device, loaded: torch.dtype, wanted: torch.dtype) -> None:
    """Tensors of the `loaded` dtype get the `wanted` one. What transformers keeps wider stays."""

    def moved(tensor: Tensor) -> Tensor:
        # It is always copied, because one view would keep a whole weight file mapped.
        return tensor.to(on, wanted if tensor.dtype == loaded else tensor.dtype, copy=True)

    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(part, name, nn.Parameter(moved(parameter), requires_grad=False))
        for name, value in (*part._buffers.items(), *vars(part).items()):
            if isinstance(value, Tensor) and not value.is_meta:
                setattr(part, name, moved(value))
