"""Makes a module's experts call our layers. Its router stays in torch."""

from typing import Any, get_args

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.general.linear import as_rows, linear_layer
from polyrail.models.general.tensors import holding, release
from polyrail.models.layers.basic import Experts, Layer

ACTIVATIONS = [
    ops.Activation(kind="relu", variant="squared"),
    *(
        ops.Activation(kind=kind, gated=gated)
        for kind in get_args(ops.ActivationKind)
        for gated in (True, False)
    ),
]
PROBED_VALUES = (-1000.0, -3.0, -0.7, 0.4, 2.0, 1000.0)
"""The large ones reveal any clamping."""


def is_experts(part: nn.Module) -> bool:
    """Whether it is behind transformers' experts interface, or is Llama 4's."""
    return hasattr(part, "is_transposed") or _is_llama4(part)


def swap_experts(part: Any, arguments: list[Any]) -> list[Layer[Any]]:
    """`arguments` are those of a call in the trace. Returns the layers that replace the weights."""
    up_name = "gate_up_proj" if getattr(part, "has_gate", True) else "up_proj"
    up, down = getattr(part, up_name), part.down_proj
    up_bias, down_bias = (getattr(part, f"{name}_bias", None) for name in (up_name, "down_proj"))
    if _is_llama4(part) or part.is_transposed:
        up, down = up.mT, down.mT
    activation = _known_activation(part, up.shape[1])
    layers: list[Layer[Any]]
    if activation is None or getattr(part, "has_post_expert_norm", False):
        if _is_llama4(part):
            return []
        layers = _one_at_a_time(part, up, down, up_bias, down_bias)
    else:
        op = ops.Experts(
            experts=len(up),
            chosen=1 if _is_llama4(part) else arguments[1].shape[-1],
            width=down.shape[1],
            inner=down.shape[2],
            renormalised=False,
            activation=activation,
            routed_outside=True,
            biased=up_bias is not None,
        )
        stacked = {"up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
        rows = {name: one.flatten(0, 1) for name, one in stacked.items() if one is not None}
        layers = [layer := holding(lambda: Experts(op), **rows)]
        part.forward = _llama4_forward(layer) if _is_llama4(part) else _fused_forward(layer)
    release(part)
    return layers


def _is_llama4(part: nn.Module) -> bool:
    return type(part).__name__ == "Llama4TextExperts"


def _activate(part: Any, x: Tensor) -> Tensor:
    if _is_llama4(part):
        gate, up = x.chunk(2, dim=-1)
        return torch.mul(part.act_fn(gate), up)
    result: Tensor = part._apply_gate(x) if getattr(part, "has_gate", True) else part.act_fn(x)
    return result


def _known_activation(part: Any, width: int) -> ops.Activation | None:
    """Modules spell one activation in many ways, so it is recognised by its values."""
    choices = torch.randint(len(PROBED_VALUES), (64, width), generator=torch.Generator())
    x = torch.tensor(PROBED_VALUES, dtype=torch.float32)[choices]
    theirs = _activate(part, x.clone())
    for activation in ACTIVATIONS:
        is_alike = activation.output_width(width) == theirs.shape[1]
        if is_alike and torch.allclose(activation(x), theirs, rtol=1e-4, atol=1e-6):
            return activation
    return None


def _fused_forward(layer: Experts) -> Any:
    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = top_k_weights.float().contiguous(), top_k_index.int().contiguous()
        y = layer.forward(as_rows(hidden_states, layer), *routing)
        return y.view(hidden_states.shape).to(hidden_states.dtype)

    return forward


def _llama4_forward(layer: Experts) -> Any:
    """Each expert is given every token, as a row of zeros if the token did not choose it."""

    def forward(x: Tensor) -> Tensor:
        rows = x.ne(0).any(1).nonzero()
        if not len(rows):
            return x
        ids = (rows // (len(x) // layer.op.experts)).int().contiguous()
        shares = torch.ones_like(ids, dtype=torch.float32)
        y = layer.forward(as_rows(x[rows[:, 0]], layer), shares, ids)
        return x.index_copy(0, rows[:, 0], y.to(x.dtype))

    return forward


def _one_at_a_time(
    part: Any, up: Tensor, down: Tensor, up_bias: Tensor | None, down_bias: Tensor | None
) -> list[Layer[Any]]:
    """For experts that our op cannot express: two linear layers each, and the rest in torch."""
    ups, downs = (
        [linear_layer(one, None if biases is None else biases[at]) for at, one in enumerate(stack)]
        for stack, biases in ((up, up_bias), (down, down_bias))
    )

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = as_rows(hidden_states, ups[0])
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            inner = _activate(part, ups[expert].forward(x[tokens]))
            y = downs[expert].forward(as_rows(inner, downs[expert]))
            if getattr(part, "has_post_expert_norm", False):
                y = part._apply_post_expert_norm(y, torch.full_like(tokens, expert))
            out.index_add_(0, tokens, y.float() * top_k_weights[tokens, ranks, None].float())
        return out.view(hidden_states.shape).to(hidden_states.dtype)

    part.forward = forward
    return [*ups, *downs]
