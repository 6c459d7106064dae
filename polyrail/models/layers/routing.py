"""A mixture of experts whose routing is a layer of its own, with an optional shared expert."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.layers.basic import Add, Experts, Gate, GateLinear, Layer, Linear, parameter
from polyrail.models.layers.blocks import Mlp
from polyrail.models.layers.tp_plan import ShardEachExpert


class Router(Layer[ops.Router]):
    initial_values: ClassVar = {"bias": 0, "selection_bias": 0, "expert_scales": 1}

    def __init__(
        self,
        op: ops.Router,
        bias: bool = False,
        selection_bias: bool = False,
        expert_scales: bool = False,
    ) -> None:
        super().__init__(op)
        self.weight = parameter(op.experts, op.width)
        self.bias = parameter(op.experts) if bias else None
        self.selection_bias = parameter(op.experts) if selection_bias else None
        self.expert_scales = parameter(op.experts) if expert_scales else None

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.op(x, self.weight, self.bias, self.selection_bias, self.expert_scales)


def experts_for(
    router: Router, inner: int, activation: ops.Activation, biased: bool = False, width: int = 0
) -> Experts:
    """The experts take the router's own inputs, unless they have another `width`."""
    return Experts(
        ops.Experts(
            experts=router.op.experts,
            chosen=router.op.chosen,
            width=width or router.op.width,
            inner=inner,
            renormalised=router.op.renormalised,
            activation=activation,
            routed_outside=True,
            biased=biased,
        )
    )


class RoutedMoE(nn.Module):
    tp_plan = ShardEachExpert(
        experts="experts", replicated=("router", "shared_gate", "narrow", "widen")
    )

    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: Mlp | None = None,
        gates_shared: bool = False,
        projection_bias: bool = False,
    ) -> None:
        """Every token also goes through `shared`. Narrower experts get projections around them."""
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared
        width, latent = router.op.width, experts.op.width
        self.narrow = Linear(width, [latent], projection_bias) if latent != width else None
        self.widen = Linear(latent, [width], projection_bias) if latent != width else None
        self.shared_gate = GateLinear(width, [1], bias=False) if gates_shared else None
        self.gate, self.add = Gate(sigmoid=True), Add()

    def forward(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        routing = self.router(x if routed_by is None else routed_by)
        y: Tensor = self.experts(self.narrow(x) if self.narrow else x, *routing)
        y = self.widen(y) if self.widen else y
        if self.shared is None:
            return y
        shared = self.shared(x)
        return self.add.forward(
            y, self.gate(shared, self.shared_gate(x)) if self.shared_gate else shared
        )
