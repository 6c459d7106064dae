"""Sources of parameters for models whose matrices are already quantised."""

import logging
from dataclasses import replace
from functools import partial

import torch

from polyrail.errors import ModelError
from polyrail.models.decoder import Decoder
from polyrail.models.loading.weights import RandomWeights, StoredWeights
from polyrail.models.quantized.checkpoint import QuantizedCheckpoint
from polyrail.models.quantized.format import ADVICE, Matrix, QuantScheme
from polyrail.models.quantized.fusing import fused
from polyrail.models.quantized.reshaping import fit_layers_to
from polyrail.models.quantized.shards import read_shard
from polyrail.models.quantized.swap import can_hold, quantizable_layers
from polyrail.models.shard_spec import ShardSpec
from polyrail.models.weight_names import Part
from polyrail.ops import Quantization, QuantizedWeight

logger = logging.getLogger(__name__)


class QuantizedWeights(StoredWeights):
    """If no quantised op supports a layer's stored form, the layer is dequantised, exactly."""

    def __init__(self, model: Decoder, checkpoint: QuantizedCheckpoint) -> None:
        self._matrices = {model.names.bare(name): one for name, one in checkpoint.matrices.items()}
        fit_layers_to(model, self._matrices)
        super().__init__(model, checkpoint)
        expanded, changed = [], set(map(model.names.bare, checkpoint.changes))
        if adapted := changed & self._matrices.keys():
            logger.warning(
                "The adapter changes %d quantised matrices, so their layers are expanded to "
                "floats. Set quantization to shrink them.",
                len(adapted),
            )
        for layer, names in quantizable_layers(model):
            if any(part.name in changed for name in names for part in self._parts[name]):
                continue
            each = {name: self._fused(self._parts[name]) for name in names}
            schemes = [matrix.quantization for matrix in each.values() if matrix]
            if len(schemes) == len(names) and can_hold(layer, schemes):
                self.quantized |= {name: matrix for name, matrix in each.items() if matrix}
            else:
                stored = (part.name for name in names for part in self._parts[name])
                expanded += [name for name in stored if name in self._matrices]
        if expanded:
            logger.warning(
                "%d quantised matrices, such as %s, are expanded to floats, since no fused layer "
                "can hold them as they are stored. Set quantization to shrink them.",
                len(expanded),
                expanded[0],
            )

    def _fused(self, parts: list[Part]) -> Matrix | None:
        return fused(parts, [self._matrices.get(part.name) for part in parts])

    def _as_stored(self, part: Part) -> Part:
        return (
            replace(part, transposed=False, stacked=None) if part.name in self._matrices else part
        )

    def _is_ignored(self, name: str) -> bool:
        layer, _, kind = self._names.bare(name).rpartition(".")
        if kind == "scales":
            raise ModelError(
                f"The tensor {name} rescales an activation, which Polyrail does not implement. "
                f"{ADVICE}"
            )
        if kind == "bias" and f"{layer}.weight" in self._matrices:
            return not self.checkpoint.read(name).any()  # AutoGPTQ gives every layer a bias.
        return super()._is_ignored(name)


class RandomQuantizedWeights(RandomWeights):
    """Random weights in a checkpoint's scheme, so that benchmarks time the real kernels."""

    def __init__(self, model: Decoder, scheme: QuantScheme) -> None:
        super().__init__()
        for name in (
            x
            for layer, names in quantizable_layers(model)
            if layer is not model.head
            for x in names
        ):
            rows, inputs = model.get_parameter(name).shape
            quantization = scheme.of(inputs, torch.float16)
            read = partial(read_shard, partial(_random_weight, quantization), quantization)
            self.quantized[name] = Matrix((rows, inputs), quantization, None, read)


def _random_weight(of: Quantization, shard: ShardSpec) -> QuantizedWeight:
    (rows, inputs), random = shard.whole, torch.Generator().manual_seed(0)
    # Each row is the same random sequence shifted by one, which is fast to generate.
    drawn = torch.randint(1, 2 * of.middle, [rows + inputs], generator=random, dtype=torch.uint8)
    scale = {"mxfp4": 120, "fp8": 0.01}.get(of.encoding or "", 0.04 / of.middle)
    if of.encoding == "fp8":
        drawn &= 0xBF  # values below 2
    scales = torch.full((rows, of.groups(inputs)), scale, dtype=of.scale_dtype)
    scales = shard.of(scales, 1, of.group_size)
    zeros = None if of.symmetric else torch.full_like(scales, of.middle, dtype=torch.uint8)
    return QuantizedWeight(shard.of(drawn.unfold(0, inputs, 1)).contiguous(), scales, zeros)
