"""Launches sampling. The launches depend only on the logits' shape, never on the settings."""

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import Kernel, padded, tiles

TILE = 2048
DIGIT_BITS = 4
"""Each pass of a search finds this many bits of a cutoff."""

# A few rows would leave most of a device idle, so each is spread over several programs.
BUSY_PROGRAMS = 1024
MOST_PARTS = 32


class Sample(Kernel, ops.Sample):
    def __call__(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        row_tiles, passes = tiles(vocabulary, TILE), 8 * logits.itemsize // DIGIT_BITS
        parts = min(tiles(BUSY_PROGRAMS, rows), row_tiles, MOST_PARTS)
        maxima, masses = (settings.new_empty(rows, row_tiles) for _ in range(2))
        sums = settings.new_empty(rows, 2, passes, parts, 2**DIGIT_BITS)
        prefixes = settings.new_empty(rows, 2, passes, dtype=torch.int32)
        cutoffs, tokens = prefixes.new_empty(rows), prefixes.new_empty(rows)

        given = logits, logits.stride(0), settings, settings.stride(0), maxima
        sizes = {"vocabulary": vocabulary, "tile": TILE, "tile_tiles": padded(row_tiles)}
        search = sizes | {"passes": passes, "digit_bits": DIGIT_BITS, "tile_parts": MOST_PARTS}
        self.launch(
            "find_maxima",
            (rows, row_tiles),
            *(logits, logits.stride(0), maxima),
            vocabulary=vocabulary,
            tile=TILE,
        )
        for top_p in (False, True):
            for done in range(passes):
                arguments = *given, sums, prefixes, done
                self.launch("search_cutoff", (rows, parts), *arguments, top_p=top_p, **search)
        self.launch("sum_kept", (rows, parts), *given, sums, prefixes, cutoffs, masses, **search)
        self.launch("draw", (rows,), *given, cutoffs, masses, tokens, none=ops.NO_TOKEN, **sizes)
        return tokens
