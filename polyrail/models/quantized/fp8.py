"""FP8: a byte of E4M3 for each weight, and a scale for a tensor, a row or a block.

Activations stay in floats, so a checkpoint's scales for them and for the KV cache are not used.
"""

import torch
from torch import Tensor

from polyrail.models.config import Config
from polyrail.models.quantized.format import (
    SCALE_DTYPES,
    Format,
    QuantScheme,
    StoredLayer,
    supported,
    unsupported,
)
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

SCALES = ("weight_scale_inv", "weight_scale")
"""The first is a factor too, despite its name."""
ACTIVATION_SCALES = (
    "input_scale",
    "activation_scale",
    "input_scale_ub",
    "input_zero_point",
    "k_scale",
    "v_scale",
)
EXPONENT_DTYPES = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))
"""A scale of these types is a power of two, stored as its exponent plus 127."""


def fp8_scheme(config: Config, block_key: str) -> QuantScheme:
    match config.values.get(block_key):
        case None:
            return QuantScheme(bits=8, group_size=None, symmetric=True, encoding="fp8")
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 32 == 0:
            return QuantScheme(
                bits=8, group_size=columns, symmetric=True, encoding="fp8", block_rows=rows
            )
    raise unsupported(config, block_key, "blocks whose width is a multiple of 32")


def claim_fp8(layer: StoredLayer) -> tuple[tuple[int, int], None]:
    outputs, inputs = layer.claim_codes("weight", torch.float8_e4m3fn)
    shapes: list[tuple[int, ...]] = [
        (-(-outputs // layer.scheme.block_rows), layer.scheme.groups(inputs))
    ]
    if layer.scheme.group_size is None:
        shapes += [(outputs,), (1, 1), (1,), ()]
    layer.claim(_scales_of(layer), (*SCALE_DTYPES, *EXPONENT_DTYPES), *shapes)
    for kind in filter(layer.has, ACTIVATION_SCALES):
        layer.claim(kind, (*SCALE_DTYPES, torch.float8_e4m3fn))
    return (outputs, inputs), None


def read_fp8(layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
    (outputs, inputs), scheme = shard.whole, layer.scheme
    codes = shard.of(layer.read("weight").view(torch.uint8))
    if int(codes.max()) == 255 or int(codes.view(torch.int8).max()) == 127:
        raise layer.fault("weight", "holds NaN")
    scales = _as_floats(layer.read(_scales_of(layer))).view(-1, scheme.groups(inputs))
    by_row = scales.repeat_interleave(scheme.block_rows, 0)[:outputs].expand(outputs, -1)
    return QuantizedWeight(codes, shard.of(by_row, 1, scheme.span(inputs)).contiguous())


def _scales_of(layer: StoredLayer) -> str:
    return next(filter(layer.has, SCALES), SCALES[0])


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype in EXPONENT_DTYPES:
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


class Fp8(Format):
    """As transformers, vLLM and DeepSeek write it."""

    name, scales = "fp8", "weight_scale_inv"

    def __init__(self, config: Config) -> None:
        supported(config, "fmt", ["e4m3"], "e4m3")
        supported(config, "expert_dtype", ["fp8"], "fp8")
        self.usual_scheme = fp8_scheme(config, "weight_block_size")

    def implies_quantized(self, kind: str) -> bool:
        return kind in SCALES

    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], None]:
        return claim_fp8(layer)

    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        return read_fp8(layer, shard)


class ModelOpt(Fp8):
    """NVIDIA's Model Optimizer, of whose algorithms only FP8 is read."""

    name, scales = "modelopt", "weight_scale"

    def __init__(self, config: Config) -> None:
        supported(config, "quant_algo", ["fp8", "fp8_per_channel_per_token"])
        super().__init__(config)
