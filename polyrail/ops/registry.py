"""Chooses an implementation for each op, once, at load."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch

from polyrail.ops.base import Op

logger = logging.getLogger(__name__)

OpT = TypeVar("OpT", bound=Op)


@dataclass(frozen=True)
class Binding:
    """Which implementation serves an op, and why the better ones do not."""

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

    def bind(self, op: OpT) -> OpT:
        """The best implementation of `op`, a contract's instance. Ops inside it are bound too."""
        facts = {field.name: getattr(op, field.name) for field in fields(op)}
        facts |= {name: self.bind(fact) for name, fact in facts.items() if isinstance(fact, Op)}
        facts.update(dtype=self.dtype, activation_dtype=self.activation_dtype, device=self.device)

        contract = type(op)
        refusals: list[str] = []
        for kernel in self.kernels:
            if issubclass(kernel, contract):
                candidate = kernel(**facts)
                reason = candidate.unsupported()
                if reason is None:
                    return self._note(candidate, refusals)
                refusals.append(f"{candidate.provider}: {reason}")
        if self.kernels and not refusals:
            refusals.append("the device has no kernel for it")
        return self._note(contract(**facts), refusals)

    def _note(self, op: OpT, refusals: list[str]) -> OpT:
        binding = Binding(op.name, op.provider, tuple(refusals))
        if binding not in self.bindings:
            self.bindings.append(binding)
            if refusals and self.logs_fallbacks:
                logger.warning(
                    "%s falls back to %s (%s)", op.name, op.provider, "; ".join(refusals)
                )
        return op
