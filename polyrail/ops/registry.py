"""Chooses an implementation for each op, once, at load."""

import logging
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

import torch

from polyrail.ops.base import Op
from polyrail.ops.quantized import Quantization

logger = logging.getLogger(__name__)

OpT = TypeVar("OpT", bound=Op)


@dataclass(frozen=True)
class Binding:
    """Records which implementation runs an op, and why each preferred kernel refused it."""

    op: str
    provider: str
    refusals: tuple[str, ...]


class OpRegistry:
    """Binds ops to the first of `kernels` that supports them, or else to the reference."""

    def __init__(
        self,
        kernels: Sequence[type[Op]],
        dtype: torch.dtype,
        activation_dtype: torch.dtype,
        device: Any = None,
    ) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.activation_dtype = activation_dtype
        self.device = device
        self.bindings: list[Binding] = []
        self.logs_fallbacks = True
        self.veto: Callable[[Op, Op], str | None] | None = None
        """Given an op and a kernel that supports it, returns any reason to pass the kernel over."""

    def silent_copy(self) -> Self:
        """Binds as this registry does, without recording or logging anything here."""
        other = copy(self)
        other.bindings, other.logs_fallbacks = [], False
        return other

    def bind(self, op: OpT) -> OpT:
        """Returns the best implementation of the contract `op`. Ops nested in it are bound too."""
        return self.bind_alike([op])[0]

    def bind_alike(self, ops: Sequence[OpT]) -> list[OpT]:
        """Binds all of `ops` to one implementation, because they share its private data layout."""
        each = [self._settings(op) for op in ops]
        contract = type(ops[0])
        refusals: list[str] = []
        for kernel in self.kernels:
            if issubclass(kernel, contract):
                candidates = [kernel(**settings) for settings in each]
                reason = next(filter(None, map(_refusal, candidates)), None)
                if reason is None and self.veto:
                    reason = next(filter(None, map(self.veto, ops, candidates)), None)
                if reason is None:
                    return [self._record(candidate, refusals) for candidate in candidates]
                refusals.append(f"{candidates[0].provider}: {reason}")
        if self.kernels and contract.wants_kernel and not refusals:
            refusals.append("the device has no kernel for it")
        return [self._record(contract(**settings), refusals) for settings in each]

    def _settings(self, op: Op) -> dict[str, Any]:
        settings = {field.name: getattr(op, field.name) for field in fields(op)}
        settings |= {
            name: self.bind(value) for name, value in settings.items() if isinstance(value, Op)
        }
        settings.update(
            dtype=self.dtype, activation_dtype=self.activation_dtype, device=self.device
        )
        return settings

    def _record(self, op: OpT, refusals: list[str]) -> OpT:
        binding = Binding(op.name, op.provider, tuple(refusals))
        if binding not in self.bindings:
            self.bindings.append(binding)
            if refusals and self.logs_fallbacks:
                logger.warning(
                    "%s falls back to %s (%s)", op.name, op.provider, "; ".join(refusals)
                )
        return op


def _refusal(kernel: Op) -> str | None:
    for name in _extensions_in_use(kernel):
        if name not in kernel.extensions:
            return f"it does not implement {name}"
    return kernel.unsupported()


def _extensions_in_use(op: Op | Quantization) -> Iterator[str]:
    """Includes those of a scheme, and of nested ops, which a kernel may fuse instead of calling."""
    for field in fields(op):
        if isinstance(value := getattr(op, field.name), Op | Quantization):
            yield from _extensions_in_use(value)
        elif field.metadata.get("extension") and value != field.default:
            yield field.name
