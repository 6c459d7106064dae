"""What every kind of check has in common: it runs in a trial, and fills in a result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from polyrail import EngineOptions
from polyrail.devices import Device
from polyrail.errors import first_line
from polyrail.ops import OpRegistry, dtype_name


@dataclass
class Trial:
    """An open device, in one of its dtypes."""

    device: Device
    dtype: torch.dtype
    options: EngineOptions
    timed: bool

    @property
    def block_size(self) -> int:
        return self.options.block_size or self.device.block_size

    @property
    def captures(self) -> bool:
        return self.device.recorder is not None and self.options.ops != "reference"

    @cached_property
    def registry(self) -> OpRegistry:
        registry = self.device.registry(self.dtype, reference=self.options.ops == "reference")
        registry.logs_fallbacks = False  # each result names its provider
        return registry


@dataclass
class Result:
    subject: str
    """An op, or a model."""
    label: str
    dtype: str
    provider: str = ""
    error: float = math.inf
    tolerance: float = 0.0
    seconds: float | None = None
    """What one call takes, where that was measured."""
    fault: str | None = None
    """What went wrong, other than the size of the error."""

    @property
    def passed(self) -> bool:
        return self.fault is None and self.error <= self.tolerance

    def __str__(self) -> str:
        finding = self.fault or f"the error is {self.error:.2g}, and {self.tolerance:g} is allowed"
        provider = f" ({self.provider})" if self.provider else ""
        return f"{self.subject}-{self.label} in {self.dtype}{provider}: {finding}"


@dataclass(frozen=True)
class Check:
    subject: str
    label: str
    measure: Callable[[Trial, Result], None]
    """Fills in the result as it goes, so that what it knew before an exception is kept."""

    def run(self, trial: Trial, catching: bool = True) -> Result:
        result = Result(self.subject, self.label, dtype_name(trial.dtype))
        try:
            with torch.no_grad():
                self.measure(trial, result)
        except Exception as error:
            if not catching:
                raise
            result.fault = f"raised {type(error).__name__}: {first_line(error)}"
        return result
