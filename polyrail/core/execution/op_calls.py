"""Tells a forward pass's op calls from everything else that it does, for graph capture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyrail.models.layers.basic import Layer
from polyrail.ops import Op

METADATA = {"__get__", "__len__", "size", "dim", "stride", "numel", "is_contiguous"}
VIEWS = {"__get__", "__getitem__", "view", "reshape", "flatten", "unflatten", "expand", "narrow"}
VIEWS |= {"split", "split_with_sizes", "chunk", "unbind", "select", "squeeze", "unsqueeze"}
VIEWS |= {"transpose", "permute", "t", "contiguous", "to", "float", "detach"}
"""Several of these copy at times, so their results are checked too."""


@contextmanager
def routed_ops(layers: list[Layer[Any]], route: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, each call of these layers' ops becomes `route(method, *arguments)`."""
    own = [layer.op for layer in layers]
    try:
        for layer in layers:
            layer.op = _RoutedOp(layer.op, route)
        yield
    finally:
        for layer, op in zip(layers, own, strict=True):
            layer.op = op


def find_torch_call(
    function: Callable[[], Tensor], layers: list[Layer[Any]]
) -> tuple[Tensor, str | None]:
    """Runs the function. Also names its first torch call, outside ops, that is more than a view."""

    def unwatched(method: Callable[..., Any], *arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return method(*arguments)

    with routed_ops(layers, unwatched), (watcher := _TorchCallWatcher()):
        return function(), watcher.found


class _TorchCallWatcher(TorchFunctionMode):
    found: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.found is None and not _is_free(name := func.__name__, args, result):
            self.found = name
        return result


def _is_free(name: str, arguments: tuple[Any, ...], result: Any) -> bool:
    """Whether the call has neither read a tensor's values nor computed any."""
    if not (tensors := _tensors_in(result)):
        return name in METADATA
    given = _tensors_in(arguments)
    storages = {tensor.untyped_storage().data_ptr() for tensor in (*given, *tensors)}
    return name in VIEWS and len(given) == len(storages) == 1


def as_tensors(result: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    """Takes what an op's method returns."""
    return (result,) if isinstance(result, Tensor) else result or ()


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return [tensor for inner in value for tensor in _tensors_in(inner)]
    return [value] if isinstance(value, Tensor) else []


class _RoutedOp:
    def __init__(self, op: Op, route: Callable[..., Any]) -> None:
        self._op, self._route = op, route

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._call(self._op, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._op, name)
        return partial(self._call, member) if callable(member) else member

    def _call(self, method: Any, *arguments: Any, **named: Any) -> Any:
        return self._route(partial(method, **named) if named else method, *arguments)
