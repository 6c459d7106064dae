"""MXFP4, as gpt-oss stores its experts: blocks of 32 floats of 4 bits, with an exponent each."""

import torch
from torch import Tensor

from polyrail.models.config import Config
from polyrail.models.quantized.format import Format, QuantScheme, StoredLayer
from polyrail.models.quantized.unpacking import unpack_across
from polyrail.models.shard_spec import ShardSpec
from polyrail.ops import QuantizedWeight

BLOCK_SIZE, NAN_EXPONENT = 32, 255


class Mxfp4(Format):
    """A layer is all the experts' matrices, stacked by rows as `ops.Experts` takes them."""

    name, scales, separator = "mxfp4", "scales", "_"

    def __init__(self, config: Config) -> None:
        self.usual_scheme = QuantScheme(
            bits=4, group_size=BLOCK_SIZE, symmetric=True, encoding="mxfp4"
        )

    def implies_quantized(self, kind: str) -> bool:
        return kind == "blocks"

    def weight_name(self, layer: str) -> str:
        return layer

    def claim(self, layer: StoredLayer) -> tuple[tuple[int, int], None]:
        match layer.claim("blocks", [torch.uint8]):
            case experts, rows, blocks, 16 if experts * rows * blocks:
                layer.claim("scales", [torch.uint8], (experts, rows, blocks))
                return (experts * rows, blocks * BLOCK_SIZE), None
        raise layer.fault("blocks", "should have the shape [experts, outputs, blocks, 16]")

    def read(self, layer: StoredLayer, shard: ShardSpec) -> QuantizedWeight:
        blocks, rows = layer.read("blocks"), shard.row_numbers()
        if layer.name.endswith("gate_up_proj"):  # An expert's gate rows and up rows alternate.
            rows = torch.arange(shard.whole[0]).view(len(blocks), -1, 2).mT.flatten()[rows]
        start, stop = shard.columns.start, shard.columns.stop

        def part(stored: Tensor, weights_in_one: int) -> Tensor:
            matrix = stored.view(shard.whole[0], -1)
            return matrix[rows, start // weights_in_one : -(-stop // weights_in_one)]

        exponents = part(layer.read("scales"), BLOCK_SIZE)
        if int(exponents.max()) == NAN_EXPONENT:
            raise layer.fault("scales", "holds NaN")
        return QuantizedWeight(unpack_across(part(blocks, 2), 4), exponents)
