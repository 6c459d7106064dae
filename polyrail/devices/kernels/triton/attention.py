"""Launches attention over the reference's cache layout. Grids depend only on tensor shapes."""

import math
from functools import cache

import torch
from torch import Tensor

from polyrail import ops
from polyrail.devices.kernels.triton.kernel import (
    INT32_LIMIT,
    SMALLEST_TILE,
    Kernel,
    padded,
    tiles,
)
from polyrail.errors import DeviceError

# The tiles of queries, keys and values must together fit in AMD's 64 KiB of shared memory.
TILE_BYTES = 16384

# A small batch of decoding sequences would leave most of a device idle, so their keys are split.
BUSY_PROGRAMS = 512
MOST_SPLITS = 32
KEYS_WORTH_A_SPLIT = 256


class Attention(Kernel, ops.Attention):
    extensions = ("relative_reach", "prefixed", "int8_cache")

    def unsupported(self) -> str | None:
        largest = TILE_BYTES // SMALLEST_TILE // self.dtype.itemsize
        if self.head_dim > largest:
            return f"heads of more than {largest} in {ops.dtype_name(self.dtype)} overflow a tile"
        return super().unsupported()

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        shape = super().cache_shape(blocks)
        # Keys and values are addressed separately, so each may use the whole 32-bit range.
        most = INT32_LIMIT // math.prod(shape[2:])
        if not self.wide_indices and blocks > most:
            raise DeviceError(
                f"This device's 32-bit indices cannot address a KV cache of {blocks} blocks. "
                f"Set num_blocks below {most}."
            )
        return shape

    def write(self, cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
        (tokens, width), tile_tokens, tile_width = k.shape, 16, 256
        stored, scales = self._by_slot(cache)
        if scales is not None:
            self.launch(
                "write_int8_kv",
                (tiles(tokens, tile_tokens), self.kv_heads),
                *(k, v, slots, *stored, *scales),
                *(tokens, k.stride(0), v.stride(0), stored.stride(1)),
                head_dim=self.head_dim,
                tile_tokens=tile_tokens,
                tile_depth=padded(self.head_dim),
            )
            return
        self.launch(
            "write_kv",
            (tiles(tokens, tile_tokens), tiles(width, tile_width)),
            *(k, v, slots, *stored),
            *(tokens, k.stride(0), v.stride(0)),
            width=width,
            tile_tokens=tile_tokens,
            tile_width=tile_width,
        )

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        assert self.block_size is not None
        assert rows.block_tables is not None
        (k, v), scales = self._by_slot(cache)
        out = q.new_empty(q.shape)
        if len(q) > len(rows.lengths):
            self._launch(q, k, v, scales, rows, rows.block_tables, self.block_size, out)
            return out

        longest = rows.block_tables.shape[1] * self.block_size
        wanted = tiles(BUSY_PROGRAMS, len(q) * self.kv_heads)
        splits = min(wanted, tiles(longest, KEYS_WORTH_A_SPLIT), MOST_SPLITS)
        parts = q.new_empty(len(q), self.heads, splits, self.head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:-1])
        self._launch(q, k, v, scales, rows, rows.block_tables, self.block_size, parts, log_totals)
        self.launch(
            "merge_splits",
            (len(q) * self.heads,),
            *(parts, log_totals, out, splits),
            head_dim=self.head_dim,
            tile_splits=MOST_SPLITS,
            tile_depth=padded(self.head_dim),
        )
        return out

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        key_starts = rows.lengths.cumsum(0, dtype=torch.int32) - rows.lengths
        out = q.new_empty(q.shape)
        self._launch(q, k, v, None, rows, key_starts, None, out)
        return out

    def _launch(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scales: Tensor | None,
        rows: ops.AttentionMetadata,
        tables: Tensor,
        block_size: int | None,
        out: Tensor,
        log_totals: Tensor | None = None,
    ) -> None:
        sequences, group = len(rows.lengths), self.heads // self.kv_heads
        tile_depth = max(padded(self.head_dim), SMALLEST_TILE)
        operands = k.dtype if scales is None else q.dtype
        # Exact float32 matmuls cannot use tensor cores and are unrolled into registers, so their
        # tiles are smaller.
        largest, warps = (32, 8) if operands == torch.float32 else (64, 4)
        tile_keys = min(TILE_BYTES // (tile_depth * operands.itemsize), largest)
        tile_rows = tile_keys if log_totals is None else SMALLEST_TILE
        splits = 1 if log_totals is None else log_totals.shape[-1]
        slopes = None if self.alibi_slopes is None else _placed(self.alibi_slopes, q.device)
        prefixes = rows.prefixes if self.prefixed else None
        bias = None if self.relative_reach is None else rows.relative_bias
        self.launch(
            "attend",
            (len(q) * group // tile_rows + sequences, self.kv_heads, splits),
            *(q, k, v, out, log_totals, rows.query_starts, rows.lengths, tables),
            *(prefixes, slopes, bias),
            *((None, None) if scales is None else scales),
            *(sequences, q.stride(0), k.stride(0), v.stride(0), tables.stride(0)),
            0 if bias is None else bias.stride(0),
            heads=self.heads,
            group=group,
            head_dim=self.head_dim,
            block_size=block_size,
            scale=self.scale,
            causal=self.causal or self.prefixed,
            window=self.window,
            soft_cap=self.soft_cap,
            reach=self.relative_reach,
            tile_rows=tile_rows,
            tile_keys=tile_keys,
            tile_depth=tile_depth,
            num_warps=warps,
            num_stages=2,
        )


@cache
def _placed(slopes: tuple[float, ...], device: torch.device) -> Tensor:
    """Uploads the slopes once, in the warm-up before capture, and keeps them alive for graphs."""
    return torch.tensor(slopes, dtype=torch.float32).to(device)
