"""Runs a module that has 16-bit weights in float32, without a float32 copy of all of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

NARROW = (torch.float16, torch.bfloat16)
NO_ARITHMETIC = {"__get__", "__getitem__", "__len__", "chunk", "dim", "numel", "size", "transpose"}
WIDENED_AT_ONCE = 1 << 20
"""So many weights stay in a CPU's cache between their conversion and their product."""


class InFloat32(TorchFunctionMode):
    """Within it, a 16-bit tensor claims to be float32, and is converted whenever it is used."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in NO_ARITHMETIC:
            result = func(*args, **kwargs)
            return torch.float32 if isinstance(result, torch.dtype) and result in NARROW else result
        if func is functional.embedding:
            return _widened(func(*args, **kwargs))
        if func is functional.linear and len(args) > 1 and args[1].dtype in NARROW:
            return _linear(*args, **kwargs)
        return func(*_widened(args), **{name: _widened(one) for name, one in kwargs.items()})


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return value.float() if isinstance(value, Tensor) and value.dtype in NARROW else value


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pieces = weight.split(max(1, WIDENED_AT_ONCE // weight.shape[1]))
    y = torch.cat([functional.linear(x.float(), piece.float()) for piece in pieces], dim=-1)
    return y if bias is None else y + bias.float()
