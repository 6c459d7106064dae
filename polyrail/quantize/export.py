"""Converts a model's parameters to an AWQ checkpoint's tensors, under the original's names."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.export.tensors import Tensors, as_stored, stored_order, with_rows
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.decoder import Decoder
from polyrail.models.quantized.awq import NIBBLES
from polyrail.models.weight_names import Part
from polyrail.ops import QuantizedWeight


class Exporter:
    def __init__(self, model: Decoder, original: Checkpoint) -> None:
        self._model, self._original = model, original
        self._stored_names = model.names.by_bare_name(original.shapes)
        self._replaced: set[str] = set()
        self._quantized: set[str] = set()

    def storable(self, parameter: str, values: Tensor) -> Tensor:
        """What a norm's weight would be, once it had been stored and read again."""
        (part,) = self._model.names.parts(self._model, parameter)
        stored = self._stored(part, values)
        return (part.convert(stored) if part.convert else stored).to(values)

    def floats(self, parameter: str, values: Tensor) -> Tensors:
        for part, rows in self._split(parameter):
            yield self._replacing(part), self._stored(part, values[rows])

    def integers(self, parameter: str, weight: QuantizedWeight) -> Tensors:
        assert weight.zeros is not None
        for part, rows in self._split(parameter):
            self._quantized.add(name := self._replacing(part))
            module, order = name.removesuffix(".weight"), stored_order(part)
            if not weight.scales[rows].isfinite().all():
                raise ModelError(
                    f"{name} has values too large for AWQ's float16 scales. "
                    "Check that the model's weights are not damaged."
                )
            yield f"{module}.qweight", _packed(weight.codes[rows][order])
            yield f"{module}.qzeros", _packed(weight.zeros[rows][order])
            yield f"{module}.scales", weight.scales[rows][order].T

    def remaining_tensors(self) -> Tensors:
        """The original's tensors that have not been replaced, unchanged."""
        for name in self._original.shapes:
            if name not in self._replaced:
                yield name, self._original.read(name)

    def config(self, original: Mapping[str, Any], group_size: int) -> dict[str, Any]:
        # Programs that read AWQ assume that these two are floats. Any others must be listed.
        usual = (f"{self._model.names.layers['embedding']}.weight", "lm_head.weight")
        floats = [
            name.removesuffix(".weight")
            for name, shape in self._original.shapes.items()
            if len(shape) == 2 and name.endswith(".weight")
            if name not in self._quantized and self._model.names.bare(name) not in usual
        ]
        settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
        settings |= {"group_size": group_size, "modules_to_not_convert": floats or None}
        return {**original, "quantization_config": settings}

    def _split(self, parameter: str) -> Iterator[tuple[Part, slice]]:
        return with_rows(self._model.names.parts(self._model, parameter))

    def _replacing(self, part: Part) -> str:
        self._replaced.add(name := self._stored_names.get(part.name, part.name))
        return name

    def _stored(self, part: Part, values: Tensor) -> Tensor:
        return as_stored(part, values).to(self._original.dtype)


def _packed(codes: Tensor) -> Tensor:
    """[rows, columns] of 4-bit codes -> int32 [columns, rows / 8]."""
    words = torch.zeros(len(codes) // len(NIBBLES), codes.shape[1], dtype=torch.int32)
    for row, nibble in enumerate(NIBBLES):
        words |= codes[row :: len(NIBBLES)].int() << 4 * nibble
    return words.T
