"""The ways to divide a quantised product among programs, which the tuner chooses from."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from polyrail.devices.kernels.triton.kernel import tiles

SHALLOWEST_SPLIT = 256
"""A split of fewer columns would spend more on its partial sums than on its weights."""


class Tiling(NamedTuple):
    """A program multiplies `rows` tokens by `width` rows of weights, `depth` columns at a time."""

    rows: int
    width: int
    depth: int
    warps: int
    stages: int
    splits: int
    """Split-K: how many programs share the columns of one tile of the output."""


# By the most tokens that they serve, with the default first. Each is a tile's rows, width, depth,
# warps and stages, and then the number of programs that split-K should reach. That number is never
# below 128, which is about the number of multiprocessors of a large card.
#
# A few tokens are memory-bound, so many programs each read a long part of a row. Many tokens are
# compute-bound, so each dequantised weight is used for as many tokens as possible.
#
# A default fits the shared memory of every card. The tuner rules out any other that does not.
WITH_TENSOR_CORES = {
    16: [(16, 64, 128, 4, 3, 384), (16, 64, 256, 4, 3, 256), (16, 64, 128, 4, 5, 768)],
    32: [(32, 64, 128, 4, 3, 256), (32, 64, 256, 4, 3, 256), (32, 128, 128, 8, 4, 128)],
    64: [(64, 64, 128, 4, 3, 256), (64, 128, 64, 4, 4, 256), (64, 128, 128, 8, 4, 128)],
    256: [(128, 128, 64, 8, 3, 128), (64, 64, 128, 4, 3, 256), (128, 128, 128, 8, 4, 128)],
    None: [(128, 128, 64, 8, 3, 128), (256, 128, 64, 8, 4, 128)],
}
# Without tensor cores a matmul is unrolled into registers, so the tiles are smaller.
WITHOUT_TENSOR_CORES = {
    16: [(16, 32, 32, 4, 2, 256), (16, 32, 32, 4, 2, 1024)],
    None: [(32, 32, 32, 4, 2, 256), (32, 32, 32, 4, 2, 1024)],
}


@cache
def candidates(
    most_tokens: int, width: int, depth: int, tensor_cores: bool
) -> Mapping[str, Tiling]:
    """The tilings for more than half of `most_tokens` and up to all, which is a power of two.

    One tiling serves that whole range, so a warm-up at its top compiles all that the range needs.
    """
    table = WITH_TENSOR_CORES if tensor_cores else WITHOUT_TENSOR_CORES
    shapes = next(some for most, some in table.items() if most is None or most_tokens <= most)
    found = {}
    for rows, tile_width, tile_depth, warps, stages, programs in shapes:
        unsplit = tiles(most_tokens // 2 + 1, rows) * tiles(width, tile_width)
        splits = min(tiles(programs, unsplit), max(depth // SHALLOWEST_SPLIT, 1))
        label = (
            f"tiles of {rows} x {tile_width} x {tile_depth} in {stages} stages, split-K {splits}"
        )
        found[label] = Tiling(rows, tile_width, tile_depth, warps, stages, splits)
    return found
