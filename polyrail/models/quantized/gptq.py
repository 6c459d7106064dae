"""GPTQ: [inputs, outputs], with a word's codes along the inputs and its zeros along the outputs."""

import torch
from torch import Tensor

from polyrail.models.config import Config
from polyrail.models.quantized.format import (
    SCALE_DTYPES,
    Format,
    QuantScheme,
    StoredLayer,
    group_size,
    pattern,
    refuse_any,
    supported,
)
from polyrail.models.quantized.unpacking import unpack_across, unpack_down, words_for
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""Version 1 stores each zero point minus 1, so a zero point of 0 borrows from its neighbour."""


class Gptq(Format):
    name, scales, zeros = "gptq", "scales", "qzeros"

    def __init__(self, config: Config) -> None:
        refuse_any(config, "is_marlin_format", "adapter", "rotation")
        supported(config, "pack_dtype", ["int32"], "int32")
        layout = supported(config, "format", ZERO_OFFSETS, "gptq")
        layout = supported(config, "checkpoint_format", ZERO_OFFSETS, layout)
        self._zero_offset = ZERO_OFFSETS[layout]
        self._needs_order = config.flag("desc_act") and not config.flag("static_groups")
        self.usual_scheme = _scheme(config)
        # GPTQModel's settings for single layers. Those that start with "-:" were left in float.
        dynamic = config.section("dynamic")
        self._exceptions = {
            pattern(config, "dynamic", key.removeprefix("+:")): _scheme(
                Config(config.values | dynamic.section(key).values, f"{dynamic.source}, {key}")
            )
            for key in dynamic.values
            if not key.startswith("-:")
        }

    def implies_quantized(self, kind: str) -> bool:
        return kind in ("qweight", "qzeros")

    def scheme(self, layer: str) -> QuantScheme:
        matches = (scheme for names, scheme in self._exceptions.items() if names.match(layer))
        return next(matches, self.usual_scheme)

    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], Tensor | None]:
        words, outputs = layer.claim_codes("qweight", torch.int32)
        inputs = words * 32 // layer.scheme.bits
        groups = layer.scheme.groups(inputs)
        layer.claim("scales", SCALE_DTYPES, (groups, outputs))
        layer.claim("qzeros", [torch.int32], (groups, words_for(outputs, layer.scheme.bits)))
        ordered = layer.has("g_idx") or (self._needs_order and groups > 1)
        return (outputs, inputs), layer.claim_order("g_idx", inputs) if ordered else None

    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        bits, group = layer.scheme.bits, layer.scheme.span(shard.whole[1])
        offsets = sum(self._zero_offset << place for place in range(0, 32, bits))
        words = shard.of(layer.read("qzeros").T, 32 // bits, group)
        zeros = unpack_down(words.long() + offsets, bits)[: shard.shape[0]]
        codes = unpack_across(shard.of(layer.read("qweight").T, 1, 32 // bits), bits)
        return QuantizedWeight(codes, shard.of(layer.read("scales").T, 1, group), zeros)


def _scheme(config: Config) -> QuantScheme:
    return QuantScheme(
        bits=supported(config, "bits", [4, 8]),
        group_size=group_size(config, -1),
        symmetric=config.flag("sym"),  # If it is not stated, the stored zero points are used.
    )
