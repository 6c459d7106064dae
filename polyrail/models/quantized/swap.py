"""Gives a skeleton's linear layers and experts quantised ops, before they are bound."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, Literal

from polyrail import ops
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Experts, Layer, Linear
from polyrail.models.layers.blocks import MoE
from polyrail.models.quantized.format import Matrix
from polyrail.models.quantized.rounding import scheme

BITS: dict[str, Literal[4, 8]] = {"int8": 8, "int4": 4}


def swap_ops(model: Decoder, wanted: str | None, stored: Mapping[str, Matrix]) -> None:
    """Matrices that are `stored` quantised keep their scheme. The others get `wanted`, if set."""
    for layer, names in quantizable_layers(model):
        if all(name in stored for name in names):
            schemes = [stored[name].quantization for name in names]
        elif wanted:
            # The head keeps 8 bits because its errors go straight into the logits. So do layers
            # that a quantised checkpoint left in float, which are likely to be sensitive.
            bits: Literal[4, 8] = 8 if layer is model.head or stored else BITS[wanted]
            schemes = [scheme(bits, model.get_parameter(name).shape[1]) for name in names]
        else:
            continue
        layer.op = _quantized_op(layer.op, schemes)


def quantizable_layers(model: Decoder) -> Iterator[tuple[Layer[Any], list[str]]]:
    """Yields each layer that can be quantised, with the names of its matrices.

    MoE routers are left out, because a small error there sends a token to another expert.
    """
    routers = {module.router for module in model.modules() if isinstance(module, MoE)}
    for path, layer in model.named_modules():
        is_quantizable = isinstance(layer, Experts) or (
            isinstance(layer, Linear) and layer.quantizable
        )
        if isinstance(layer, Layer) and is_quantizable and layer not in routers:
            kinds = ["weight"] if isinstance(layer, Linear) else ["up", "down"]
            yield layer, [f"{path}.{kind}" for kind in kinds]


def can_hold(layer: Layer[ops.Op], schemes: list[ops.Quantization]) -> bool:
    if isinstance(layer, Linear):
        return True
    up, down = schemes
    return not (up.reordered or down.reordered) and (up.encoding == "fp8") == (
        down.encoding == "fp8"
    )


def quantization_of(op: ops.Op, kind: str) -> ops.Quantization | None:
    """How `op` holds its parameter `kind`."""
    if isinstance(op, ops.QuantizedExperts):
        return {"up": op.up_quantization, "down": op.down_quantization}.get(kind)
    return op.quantization if isinstance(op, ops.QuantizedLinear) and kind == "weight" else None


def pack(op: ops.Op, kind: str, weight: ops.QuantizedWeight) -> ops.Packed:
    if isinstance(op, ops.QuantizedExperts):
        return op.pack_weight(kind, weight)
    assert isinstance(op, ops.QuantizedLinear)
    return op.pack_weight(weight)


def _quantized_op(op: ops.Op, schemes: list[ops.Quantization]) -> ops.Op:
    facts: dict[str, Any] = {field.name: getattr(op, field.name) for field in fields(op)}
    if isinstance(op, ops.Experts):
        up, down = schemes
        mixed = up != replace(down, group_size=up.group_size)
        return ops.QuantizedExperts(
            **facts, up_quantization=up, down_quantization=down, mixed=mixed
        )
    return ops.QuantizedLinear(**facts, quantization=schemes[0])
