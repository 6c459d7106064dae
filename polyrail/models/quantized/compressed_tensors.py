"""compressed-tensors: [outputs, inputs], as signed bytes or with a word's codes along a row."""

import re

import torch
from torch import Tensor

from polyrail.errors import ModelError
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
    unsupported,
)
from polyrail.models.quantized.fp8 import claim_fp8, fp8_scheme, read_fp8
from polyrail.models.quantized.unpacking import unpack_across, unpack_down, words_for
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

LAYOUTS = ("pack-quantized", "int-quantized", "naive-quantized", "float-quantized")


class CompressedTensors(Format):
    name, scales, zeros = "compressed-tensors", "weight_scale", "weight_zero_point"

    def __init__(self, config: Config) -> None:
        refuse_any(config, "kv_cache_scheme", "transform_config", "moe_sparsity_config")
        supported(config.section("sparsity_config"), "format", ["dense"], "dense")
        supported(config, "quantization_status", ["compressed", "frozen"], "compressed")
        supported(config, "format", [*LAYOUTS, "mixed-precision"])
        groups = config.section("config_groups")
        if not groups.values:
            raise config.complaint("config_groups", "an object with a group in it")
        self._by_name: dict[str, QuantScheme] = {}
        self._by_pattern: dict[re.Pattern[str], QuantScheme] = {}
        self._reordered: set[QuantScheme] = set()
        for group in map(groups.section, groups.values):
            supported(group, "format", LAYOUTS, config.values["format"])
            self._add(group)
        schemes = [*self._by_name.values(), *self._by_pattern.values()]
        self.usual_scheme = self._by_name.get("Linear", schemes[0])

    def _add(self, group: Config) -> None:
        weights = group.section("weights")
        if not (scheme := _scheme(weights)).encoding:  # Before FP8 weights, nothing is rounded.
            _check_activations(group)
        if weights.values.get("actorder") in (True, "group", "dynamic"):
            self._reordered.add(scheme)
        targets = group.values.get("targets")
        if not (targets and isinstance(targets, list) and all(type(x) is str for x in targets)):
            raise group.complaint("targets", "a list of names")
        for target in targets:
            if target.startswith("re:"):
                self._by_pattern[pattern(group, "targets", target[3:])] = scheme
            elif target[:1].isupper() and target != "Linear":
                raise unsupported(group, "targets", "the class Linear, and layers' names")
            else:
                self._by_name[target] = scheme

    def implies_quantized(self, kind: str) -> bool:
        return kind in ("weight_packed", "weight_scale")

    def scheme(self, layer: str) -> QuantScheme:
        # Where several patterns match, compressed-tensors takes the first in sorted order.
        patterns = sorted(self._by_pattern, key=lambda names: names.pattern)
        matches = (self._by_pattern[names] for names in patterns if names.match(layer))
        if scheme := self._by_name.get(layer) or next(matches, self._by_name.get("Linear")):
            return scheme
        raise ModelError(
            f"The layer {layer} is quantised, but is no target of config_groups. Check that "
            "config.json belongs to these weights."
        )

    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], Tensor | None]:
        if layer.scheme.encoding:
            return claim_fp8(layer)
        outputs, inputs = _claim_codes(layer)
        groups = layer.scheme.groups(inputs)
        each, for_all = (outputs, groups), [(1,), ()] if groups == 1 else []
        layer.claim(self.scales, SCALE_DTYPES, each, *for_all)
        if layer.has(self.zeros) and layer.dtype(self.zeros) == torch.int32:
            layer.claim(self.zeros, [torch.int32], (words_for(outputs, layer.scheme.bits), groups))
        elif layer.has(self.zeros) or not layer.scheme.symmetric:
            layer.claim(self.zeros, [torch.int8, torch.int32], each, *for_all)
        ordered = layer.has("weight_g_idx") or (layer.scheme in self._reordered and groups > 1)
        return (outputs, inputs), layer.claim_order("weight_g_idx", inputs) if ordered else None

    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        if layer.scheme.encoding:
            return read_fp8(layer, shard)
        (outputs, inputs), bits = shard.whole, layer.scheme.bits
        group = layer.scheme.span(inputs)

        def by_group(kind: str) -> Tensor:
            return shard.of(layer.read(kind).expand(outputs, layer.scheme.groups(inputs)), 1, group)

        if layer.has("weight_packed"):
            words = shard.of(layer.read("weight_packed"), 1, 32 // bits)
            codes = unpack_across(words, bits)[:, : len(shard.columns)]
        else:
            codes = _unsigned(layer, "weight", shard.of(layer.read("weight")))
        if not layer.has(self.zeros):
            zeros = None
        elif layer.dtype(self.zeros) == torch.int32:
            words = shard.of(layer.read(self.zeros), 32 // bits, group)
            zeros = unpack_down(words, bits)[: shard.shape[0]]
        else:
            zeros = _unsigned(layer, self.zeros, by_group(self.zeros))
        return QuantizedWeight(codes, by_group(self.scales), zeros)


def _scheme(weights: Config) -> QuantScheme:
    supported(weights, "dynamic", [False], False)
    if supported(weights, "type", ["int", "float"], "int") == "float":
        supported(weights, "num_bits", [8])
        supported(weights, "symmetric", [True], True)
        supported(weights, "strategy", ["channel", "tensor", "block"], "channel")
        return fp8_scheme(weights, "block_structure")
    implied = "channel" if weights.values.get("group_size", -1) == -1 else "group"
    strategy = supported(weights, "strategy", ["group", "channel", "tensor"], implied)
    return QuantScheme(
        bits=supported(weights, "num_bits", [4, 8]),
        group_size=group_size(weights) if strategy == "group" else None,
        symmetric=weights.flag("symmetric", True),
    )


def _check_activations(group: Config) -> None:
    """Kernels quantise activations dynamically, and cannot reproduce static scales' clipping."""
    refuse_any(group, "output_activations")
    inputs = group.section("input_activations")
    if inputs.values:
        supported(inputs, "type", ["int"], "int")
        supported(inputs, "num_bits", [8], 8)
        supported(inputs, "dynamic", [True], False)
        supported(inputs, "strategy", ["token"])


def _claim_codes(layer: StoredLayer) -> tuple[int, int]:
    if layer.has("weight") and not layer.has("weight_packed"):
        return layer.claim_codes("weight", torch.int8)
    outputs, words = layer.claim_codes("weight_packed", torch.int32)
    if not layer.has("weight_shape"):
        return outputs, words * 32 // layer.scheme.bits
    layer.claim("weight_shape", [torch.int64, torch.int32], (2,))
    rows, inputs = layer.read("weight_shape").tolist()
    if (rows, words_for(inputs, layer.scheme.bits)) != (outputs, words):
        raise layer.fault(
            "weight_shape",
            f"says {[rows, inputs]}, which at {layer.scheme.bits} bits is not what "
            "weight_packed holds",
        )
    return outputs, inputs


def _unsigned(layer: StoredLayer, kind: str, signed: Tensor) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << layer.scheme.bits - 1)
    if int(codes.max()) >> layer.scheme.bits:
        raise layer.fault(kind, f"holds values that do not fit in {layer.scheme.bits} bits")
    return codes
