"""A mixture of experts on torch-npu's grouped product, whose group sizes stay on the device."""

from typing import Any

from torch import Tensor

from polyrail import ops
from polyrail.devices.vendors.ascend.vendor import A2_AND_LATER, Kernel, npu
from polyrail.ops.experts import ExpertsBase

MOST_GROUPS, LONGEST_ROW = 1024, 65535
AS_COUNTS, GROUPS_OF_ROWS, ONE_OUTPUT = 1, 0, 2


class GroupedExperts(Kernel, ExpertsBase):
    """Routes with the reference, because the vendor's routing op does not define ties."""

    capturable = True
    extensions = ("routed_outside", "variant")

    def unsupported(self) -> str | None:
        if not 2 <= self.experts <= MOST_GROUPS:
            return f"it takes from 2 to {MOST_GROUPS} experts"
        if max(self.width, self.inner) > LONGEST_ROW:
            return f"it takes rows of {LONGEST_ROW} values at most"
        return self.lacks("npu_moe_init_routing_v2", A2_AND_LATER) or self.lacks(
            "npu_grouped_matmul", A2_AND_LATER, optional="group_list_type"
        )

    def mixture(self, x: Tensor, scores: Tensor, up: Any, down: Any) -> Tensor:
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
        grouped, places, sizes, _ = npu.npu_moe_init_routing_v2(
            x.contiguous(),
            ids.int().contiguous(),
            active_num=ids.numel(),
            expert_num=self.experts,
            active_expert_range=[0, self.experts],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=AS_COUNTS,
            quant_mode=-1,
        )
        inner = self.activation(self.multiply(grouped, up, sizes))
        results = self.multiply(inner, down, sizes).index_select(0, places)
        return (shares.to(x.dtype)[:, None] @ results.view(*ids.shape, self.width))[:, 0]

    def multiply(self, x: Tensor, weights: Any, sizes: Tensor) -> Tensor:
        """Multiplies each group of rows by its expert's part of `up` or `down`."""
        raise NotImplementedError

    def product(self, x: Tensor, stack: Tensor, sizes: Tensor, **scaling: list[Tensor]) -> Tensor:
        out: Tensor = npu.npu_grouped_matmul(
            [x.contiguous()],
            [stack],
            group_list=sizes,
            group_list_type=AS_COUNTS,
            group_type=GROUPS_OF_ROWS,
            split_item=ONE_OUTPUT,
            **scaling,
        )[0]
        return out


class Experts(GroupedExperts, ops.Experts):
    def __call__(self, x: Tensor, scores: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return self.mixture(x, scores, up, down)

    def multiply(self, x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
        return self.product(x, weights.unflatten(0, (self.experts, -1)).mT, sizes)
