"""Runs the trainer's forward pass on the serving kernels, with a backward pass of its own.

The serving model is a second instance of the same definition, with packed weights. Each layer of
the trained model takes its output from its counterpart there. So the output has the bits that the
engine gives, wherever the kernels' results do not depend on the batch. A matmul's gradient is
written out here, and any other op's is that of its torch reference, which is run again for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from polyrail import ops
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Attention, Embedding, Layer, Linear
from polyrail.train.lora import Lora

METHODS = ("forward", "lookup", "absorb")
"""The methods through which a layer calls its op."""


class ServingKernels:
    def __init__(self, served: Decoder, registry: ops.OpRegistry) -> None:
        self.served, self.registry = served, registry
        self.adapter_slot: int | None = None
        """Where the serving model holds the adapter that is trained. Without it, torch adds it."""

    def fits(self, model: Decoder) -> bool:
        """A quantised checkpoint may divide the serving model into other layers."""
        return _layers(model).keys() <= _layers(self.served).keys()

    def attach(self, model: Decoder) -> None:
        """Frozen matrices are dropped from `model`, since the serving model has them."""
        counterparts = _layers(self.served)
        for path, layer in _layers(model).items():
            served = counterparts[path]
            if isinstance(layer, Attention):
                layer.op = ServedAttention(layer.op, served)  # type: ignore[assignment]
                continue
            for name in (name for name in METHODS if hasattr(layer, name)):
                kernel, reference = getattr(served, name), getattr(layer, name)
                vars(layer)[name] = partial(_call_layer, layer, kernel, reference)
            is_matmul = isinstance(layer, Linear) and type(layer).forward is Linear.forward
            if is_matmul:
                vars(layer)["forward"] = partial(self._linear, layer, served)
            if (is_matmul or type(layer) is Embedding) and not layer.weight.requires_grad:
                layer.register_parameter("weight", None)

    def _linear(self, layer: Any, served: Any, x: Tensor) -> Tensor:
        lora: Lora | None = getattr(layer, "lora", None)
        a, b = lora.factors() if lora else (None, None)
        y: Tensor = _Matmul.apply(served, self.adapter_slot, x, layer.weight, layer.bias, a, b)  # type: ignore[no-untyped-call]
        if layer.op.activation is None:
            return y
        assert served.op.activation is not None
        return with_reference_gradient(served.op.activation, layer.op.activation, [y])  # type: ignore[no-any-return]


class ServedAttention:
    """Stands in for an attention op. The layer's own `forward` also passes tensors in the batch."""

    def __init__(self, reference: ops.Attention, served: Any) -> None:
        self._reference, self._served = reference, served

    def __getattr__(self, setting: str) -> Any:
        return getattr(self._reference, setting)

    def turn(self, q: Tensor, k: Tensor, angles: Tensor | None) -> Any:
        if self.rope is None or angles is None:
            return q, k
        return with_reference_gradient(self._served.op.turn, self._reference.turn, [q, k, angles])

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Any:
        kernel = partial(self._served.op.uncached, rows=replace(rows, sinks=self._served.sinks))
        reference = partial(self._reference.uncached, rows=rows)
        sinks = [] if rows.sinks is None else [rows.sinks]
        return with_reference_gradient(kernel, reference, [q, k, v], sinks)


def with_reference_gradient(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    parameters: Sequence[Tensor] = (),
) -> Any:
    """`kernel(*arguments)`, with the gradients of `reference`, which also reads `parameters`."""
    return _Recomputed.apply(kernel, reference, len(arguments), *arguments, *parameters)  # type: ignore[no-untyped-call]


def _call_layer(layer: Layer[Any], kernel: Any, reference: Any, *given: Any, **named: Any) -> Any:
    def positional(method: Any) -> Callable[..., Any]:
        count = len(given)
        return lambda *x: method(*x[:count], **dict(zip(named, x[count:], strict=True)))

    trained = [one for one in layer.parameters(recurse=False) if one.requires_grad]
    arguments = [*given, *named.values()]
    return with_reference_gradient(positional(kernel), positional(reference), arguments, trained)


def _layers(model: Decoder) -> dict[str, Layer[Any]]:
    return {path: one for path, one in model.named_modules() if isinstance(one, Layer)}


class _Recomputed(Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, reference: Any, count: int, *inputs: Any) -> Any:
        arguments, ctx.parameters, ctx.reference = inputs[:count], inputs[count:], reference
        ctx.others = [None if isinstance(one, Tensor) else one for one in arguments]
        ctx.save_for_backward(*(one if isinstance(one, Tensor) else None for one in arguments))
        ctx.set_materialize_grads(False)
        return kernel(*(one.detach() if isinstance(one, Tensor) else one for one in arguments))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[3:]
        arguments = [
            other if tensor is None else tensor.detach().requires_grad_(need)
            for tensor, other, need in zip(ctx.saved_tensors, ctx.others, needs, strict=False)
        ]
        with torch.enable_grad():
            results = ctx.reference(*arguments)
        pairs = zip(results if isinstance(results, tuple) else [results], gradients, strict=True)
        used = [(y, dy.to(y.dtype)) for y, dy in pairs if dy is not None and y.requires_grad]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        wanted = [x for x, need in zip((*arguments, *ctx.parameters), needs, strict=True) if need]
        outputs, given = zip(*used, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, given, allow_unused=True))
        return None, None, None, *(next(found) if need else None for need in needs)


class _Matmul(Function):
    """`x @ weight.T + bias + x @ a.T @ b.T`. A frozen weight is None."""

    @staticmethod
    def forward(ctx: Any, served: Linear, slot: int | None, x: Tensor, *parameters: Any) -> Tensor:
        weight, _, a, b = parameters
        ctx.served = served
        needs_x = weight is not None or a is not None
        ctx.save_for_backward(x if needs_x else None, weight, a, b)
        x = x.detach()
        if a is not None and slot is not None:
            slots = torch.full((len(x),), slot, dtype=torch.int32, device=x.device)
            return served.request_adapters.before_activation(served, x, slots)  # type: ignore[union-attr,operator,no-any-return]
        y = served.before_activation(x)
        return y if a is None else y.addmm_(x @ a.T.to(x.dtype), b.T.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved: list[Any] = [one if one is None else one.to(dy.dtype) for one in ctx.saved_tensors]
        x, weight, a, b = saved
        _, _, needs_dx, needs_dweight, needs_dbias, *_ = ctx.needs_input_grad
        dx = da = db = None
        if needs_dx:
            if weight is None:  # Unpacking it costs far less than the matmul does.
                rows = torch.arange(dy.shape[1], dtype=torch.int32, device=dy.device)
                weight = ctx.served.lookup(rows)
            dx = dy @ weight
        if a is not None:
            low_rank = dy @ b
            da, db = low_rank.T @ x, dy.T @ (x @ a.T)
            dx = dx if dx is None else dx.addmm_(low_rank, a)
        dweight, dbias = dy.T @ x if needs_dweight else None, dy.sum(0) if needs_dbias else None
        return None, None, dx, dweight, dbias, da, db
