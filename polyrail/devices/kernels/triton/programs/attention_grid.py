"""How a program of attention finds its work, in a grid that was sized from shapes alone."""

import triton
import triton.language as tl

SEARCHED = tl.constexpr(256)
"""How many sequences a program looks at in one step."""


@triton.jit
def locate_rows(
    query_starts: tl.tensor, sequences: tl.tensor, group: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the program's sequence, and its tile's first row within that sequence.

    Each sequence gets one more tile than its rows fill. That way its first tile can be computed
    from its first token, and the grid from shapes alone. A tile that is not needed has no rows.
    """
    # A prompt's last rows see the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence = -1
    for first in range(0, sequences, SEARCHED):
        other = first + tl.arange(0, SEARCHED)
        exists = other < sequences
        begins = tl.load(query_starts + other, exists, 0) * group // tile_rows + other
        sequence += tl.sum((exists & (begins <= tile)).to(tl.int32), 0)
    first_tile = tl.load(query_starts + sequence) * group // tile_rows + sequence
    return sequence, (tile - first_tile) * tile_rows


@triton.jit
def locate_split(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    most_queries: tl.tensor,
    window: tl.constexpr,
    shortest_split: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the program's sequence, its split of that sequence, and the number of such splits.

    The keys of all sequences are divided into equal shares, so a sequence gets splits in proportion
    to its length. One program for each sequence is left out of the division, because each number of
    splits is rounded up. A program that is not needed gets three zeros.
    """
    total = 0
    for first in range(0, sequences, SEARCHED):
        other = first + tl.arange(0, SEARCHED)
        work = _tiles(other, query_starts, lengths, sequences, most_queries, window, tile_keys)
        total += tl.sum(work, 0)
    share = tl.maximum(tl.cdiv(total, tl.num_programs(0) - sequences), shortest_split // tile_keys)

    sequence = 0
    split = 0
    splits = 0
    remaining = tl.program_id(0)
    for first in range(0, sequences, SEARCHED):
        other = first + tl.arange(0, SEARCHED)
        work = _tiles(other, query_starts, lengths, sequences, most_queries, window, tile_keys)
        counts = tl.cdiv(work, share)
        within = remaining - (tl.cumsum(counts, 0) - counts)
        mine = (within >= 0) & (within < counts)
        sequence += tl.sum(tl.where(mine, other, 0), 0)
        split += tl.sum(tl.where(mine, within, 0), 0)
        splits += tl.sum(tl.where(mine, counts, 0), 0)
        remaining -= tl.sum(counts, 0)
    return sequence, split, splits


@triton.jit
def _tiles(
    sequence: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    most_queries: tl.tensor,
    window: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tl.tensor:
    """Counts the tiles of keys that each sequence's queries see, or 0 if it is a prompt."""
    exists = sequence < sequences
    first_token = tl.load(query_starts + sequence, exists, 0)
    count = tl.load(query_starts + sequence + 1, exists, 0) - first_token
    keys = tl.load(lengths + sequence, exists, 0)
    if window is not None:
        keys = tl.minimum(keys, window + count - 1)
    return tl.where(count <= most_queries, tl.cdiv(keys, tile_keys), 0)
