"""Presents a quantised checkpoint with the tensor names and shapes of a float one."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.quantized.format import Format, Matrix, StoredLayer
from polyrail.models.quantized.shards import read_shard
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight


class QuantizedCheckpoint(Checkpoint):
    """Each quantised layer's tensors appear as one dequantised `weight` of [outputs, inputs]."""

    def __init__(self, folder: Path, format: Format) -> None:
        self._stored, self._format = Checkpoint(folder), format
        self.shapes, self.dtypes = dict(self._stored.shapes), dict(self._stored.dtypes)
        self.matrices: dict[str, Matrix] = {}
        self.changes = {}
        names = (name.rpartition(format.separator) for name in self._stored.shapes)
        for name in dict.fromkeys(
            layer for layer, _, kind in names if format.implies_quantized(kind)
        ):
            self._add(StoredLayer(self._stored, name, format.scheme(name), format.separator))
        if not self.matrices:
            raise ModelError(
                f"The config in {folder} names {format.name}, but no layer is stored that way. "
                "Check that it belongs to these weights."
            )
        # Scales do not count: they are often float16 in a model that would overflow float16.
        self.dtype = self._stored.main_dtype(x for x in self.shapes if x not in self.matrices)

    def read_stored(self, name: str) -> Tensor:
        if matrix := self.matrices.get(name):
            return matrix.quantization.expand(matrix.read(ShardSpec.all_of(matrix.shape)))
        return self._stored.read(name)

    def _add(self, layer: StoredLayer) -> None:
        shape, order = self._format.claim(layer)
        for name in layer.claimed:
            del self.shapes[name], self.dtypes[name]
        name = self._format.weight_name(layer.name)
        scale_dtype = torch.float32 if layer.scheme.encoding else layer.dtype(self._format.scales)
        if name in self.shapes:
            raise layer.fault("weight", "is stored beside the layer's quantised codes")
        assert scale_dtype is not None
        quantization = layer.scheme.of(shape[1], scale_dtype, reordered=order is not None)
        read = partial(read_shard, partial(self._read, layer, order), quantization)
        self.matrices[name] = Matrix(shape, quantization, order, read)
        self.shapes[name], self.dtypes[name] = shape, scale_dtype

    def _read(self, layer: StoredLayer, order: Tensor | None, shard: ShardSpec) -> QuantizedWeight:
        codes, scales, zeros, _ = self._format.read(layer, shard)
        if not scales.isfinite().all():
            raise layer.fault(self._format.scales, "holds a scale that is not finite")
        if layer.scheme.symmetric and zeros is not None:
            if (zeros != 1 << layer.scheme.bits - 1).any():
                raise layer.fault(
                    self._format.zeros,
                    "holds zero points off the middle, though the config says symmetric",
                )
            zeros = None
        codes = codes if order is None else codes.index_select(1, order)
        return QuantizedWeight(codes, scales, zeros, order)
