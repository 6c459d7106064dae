"""Hides the blocks that have left a sliding window from a vendor's attention."""

from dataclasses import replace
from itertools import pairwise

import torch

from polyrail.ops import Attention, AttentionMetadata


def without_freed_blocks(op: Attention, rows: AttentionMetadata) -> AttentionMetadata:
    """The same step, with each sequence starting at the first block that its queries can see.

    A vendor's op may read keys that it masks, so NaN in a freed block would reach the output. It
    aligns its masks with the end of each sequence, so dropping leading blocks changes nothing else.
    """
    assert rows.block_tables is not None
    assert op.block_size is not None
    if op.window is None:
        return rows
    queries = (end - start for start, end in pairwise(rows.host_query_starts))
    host_lengths = [
        length - max(0, length - count + 1 - op.window) // op.block_size * op.block_size
        for length, count in zip(rows.host_lengths, queries, strict=True)
    ]
    if host_lengths == rows.host_lengths:
        return rows
    first_visible = rows.lengths - rows.query_starts.diff() + 1 - op.window
    freed = first_visible.clamp(min=0) // op.block_size
    width = rows.block_tables.shape[1]
    columns = (torch.arange(width, device=freed.device) + freed[:, None]).clamp(max=width - 1)
    return replace(
        rows,
        block_tables=rows.block_tables.gather(1, columns),
        lengths=rows.lengths - freed * op.block_size,
        host_lengths=host_lengths,
    )
