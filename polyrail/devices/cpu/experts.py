"""Routers and experts on the C++ kernels."""

from functools import cached_property
from typing import Any

from torch import Tensor

from polyrail import ops
from polyrail.devices.cpu.matmuls import (
    Matmul,
    packed_codes,
    packed_floats,
    quantized_layout,
    tuned_as,
)
from polyrail.ops.experts import ExpertsBase
from polyrail.ops.quantized import Packed, QuantizedWeight


class Router(Matmul, ops.Router):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return packed_floats(self, [parameter], gated=False)[0] if name == "weight" else parameter

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        selection_bias: Tensor | None,
        expert_scales: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        logits = self.native.output(x.shape[0], self.experts)
        self.call("linear", self.tuner.tuning("float32"), x, weight, bias, None, False, logits)
        return _route(self, self, logits, selection_bias, expert_scales)


class Mixture(Matmul, ExpertsBase):
    """What float and quantised experts have in common."""

    extensions = ("routed_outside", "biased", "variant", "encoding", "mixed")

    def route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return _route(self, self._router, scores, None, None)

    def __call__(self, x: Tensor, scores: Tensor, up: Any, down: Any) -> Tensor:
        return self.apply(x, *self.route(scores), up, down)

    def apply(
        self,
        x: Tensor,
        shares: Tensor,
        ids: Tensor,
        up: Any,
        down: Any,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        out = self.native.output(*x.shape)
        weights = (up, down) if isinstance(up, Tensor) else (*up, *down)
        given = x, shares, ids, *weights, up_bias, down_bias, self.activation.function
        self.call(*self.kernel_and_layout(), *given, out)
        return out

    def kernel_and_layout(self) -> tuple[Any, ...]:
        """The kernel's name and its first arguments."""
        raise NotImplementedError


class Experts(Mixture, ops.Experts):
    def pack(self, name: str, parameter: Tensor) -> Tensor:
        if name.endswith("bias"):
            return parameter.float()
        gated = name == "up" and self.activation.gated
        return packed_floats(self, parameter.chunk(self.experts), gated)

    def kernel_and_layout(self) -> tuple[Any, ...]:
        tuning = self.tuner.tuning(ops.dtype_name(self.dtype))
        return "experts", tuning, self.inner, self.activation.gated


class QuantizedExperts(Mixture, ops.QuantizedExperts):
    @cached_property
    def layouts(self) -> dict[str, Any]:
        up, down, gated = self.up_quantization, self.down_quantization, self.activation.gated
        return {
            "up": quantized_layout(self, up, self.width, self.up_rows, gated),
            "down": quantized_layout(self, down, self.inner, self.width, gated=False),
        }

    def pack(self, name: str, parameter: Tensor) -> Tensor:
        return parameter.float()

    def pack_weight(self, name: str, weight: QuantizedWeight) -> Packed:
        return (
            packed_codes(
                self, self.layouts[name], self.quantization_of(name), weight, self.experts
            ),
        )

    def kernel_and_layout(self) -> tuple[Any, ...]:
        tuning = self.tuner.tuning(tuned_as(self.up_quantization))
        return "quantized_experts", tuning, *self.layouts.values()


def _route(
    kernel: Matmul, of: ops.Router, logits: Tensor, *vectors: Tensor | None
) -> tuple[Tensor, Tensor]:
    weighing = of.scoring == "sigmoid", of.renormalised, of.min_sum, of.factor
    rule = kernel.native.calls.RoutingRule(*weighing, of.groups, of.chosen_groups, of.group_rank_by)
    shape = logits.shape[0], of.chosen
    shares, ids = kernel.native.output(*shape), kernel.indices(*shape)
    kernel.call("route", rule, logits, *vectors, shares, ids)
    return shares, ids


EXPERTS = (Router, Experts, QuantizedExperts)
