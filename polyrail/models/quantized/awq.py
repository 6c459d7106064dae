"""AWQ's GEMM layout: [inputs, outputs], with eight outputs interleaved in a word."""

import torch
from torch import Tensor

from polyrail.models.config import Config, ConfigSchema
from polyrail.models.quantized.format import (
    SCALE_DTYPES,
    Format,
    QuantScheme,
    StoredLayer,
    group_size,
    supported,
    unsupported,
)
from polyrail.models.quantized.unpacking import unpack_down
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where each of a word's eight outputs is, counted from the low bits."""

AUTOAWQ = ConfigSchema(
    spellings={"bits": ("bits", "w_bit"), "group_size": ("group_size", "q_group_size")}
)


class Awq(Format):
    name, scales, zeros = "awq", "scales", "qzeros"

    def __init__(self, config: Config) -> None:
        config = config.read_in(AUTOAWQ)
        for key in ("version", "format", "checkpoint_format"):
            supported(config, key, ["gemm"], "gemm")
        if config.values.get("backend") == "llm-awq":
            raise unsupported(config, "backend", "AutoAWQ's gemm layout")
        supported(config, "zero_point", [True], True)
        self.usual_scheme = QuantScheme(
            bits=supported(config, "bits", [4], 4),
            group_size=group_size(config, 128),
            symmetric=False,
        )

    def implies_quantized(self, kind: str) -> bool:
        return kind in ("qweight", "qzeros")

    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], Tensor | None]:
        inputs, words = layer.claim_codes("qweight", torch.int32)
        groups = layer.scheme.groups(inputs)
        layer.claim("scales", SCALE_DTYPES, (groups, 8 * words))
        layer.claim("qzeros", [torch.int32], (groups, words))
        return (8 * words, inputs), None

    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        group = layer.scheme.span(shard.whole[1])
        codes = unpack_down(shard.of(layer.read("qweight").T, 8), 4, NIBBLES)
        zeros = unpack_down(shard.of(layer.read("qzeros").T, 8, group), 4, NIBBLES)
        return QuantizedWeight(codes, shard.of(layer.read("scales").T, 1, group), zeros)
