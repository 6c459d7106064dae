"""Launches attention over the reference's cache layout. Grids depend only on tensor shapes."""

import math
from functools import cache, cached_property, partial
from typing import NamedTuple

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

SPLIT_PROGRAMS = (1024, 512, 2048)
"""Candidates for the number of programs that share the keys of the decoding sequences.

Tuning sees only contexts of one length, so even the least must be enough for a very long one.
"""
MOST_SPLITS = 256
"""One program merges all the splits of a head."""
SHORTEST_SPLIT = 128
MERGE_TILE = 16


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Keys(NamedTuple):
    """Where a call's keys and values are. Without a cache, a table is a sequence's first key."""

    k: Tensor
    v: Tensor
    scales: Tensor | None
    tables: Tensor
    block_size: int | None


class Attention(Kernel, ops.Attention):
    extensions = ("relative_reach", "prefixed", "int8_cache", "has_sinks", "latent_dim")

    def unsupported(self) -> str | None:
        largest = TILE_BYTES // SMALLEST_TILE // self.dtype.itemsize
        if self.value_dim > largest:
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
        caches = stored[0], None if self.latent_dim else stored[1]
        if scales is not None:
            self.launch(
                "write_int8_kv",
                (tiles(tokens, tile_tokens), self.kv_heads),
                *(k, v, slots, *caches, scales[0], scales[-1]),
                *(tokens, k.stride(0), v.stride(0), stored.stride(1)),
                head_dim=self.head_dim,
                tile_tokens=tile_tokens,
                tile_depth=padded(self.head_dim),
            )
            return
        self.launch(
            "write_kv",
            (tiles(tokens, tile_tokens), tiles(width, tile_width)),
            *(k, v, slots, *caches),
            *(tokens, k.stride(0), v.stride(0)),
            width=width,
            tile_tokens=tile_tokens,
            tile_width=tile_width,
        )

    def __call__(self, q: Tensor, cache: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        assert self.block_size is not None
        assert rows.block_tables is not None
        stored, scales = self._by_slot(cache)
        keys = Keys(stored[0], stored[-1], scales, rows.block_tables, self.block_size)
        if len(q) == len(rows.lengths):
            subject = f"{self._subject}, decoding up to {padded(len(q))} sequences"
            run = partial(self._paged, q, keys, rows, None)
            return self.run_fastest(subject, self._split_counts, run)
        splits = next(iter(self._split_counts.values()))
        return self.run_fastest(
            f"{self._subject}, over prompts of up to {padded(len(q))} tokens",
            self._prompt_tiles,
            partial(self._paged, q, keys, rows, splits=splits),
        )

    def uncached(self, q: Tensor, k: Tensor, v: Tensor, rows: ops.AttentionMetadata) -> Tensor:
        key_starts = rows.lengths.cumsum(0, dtype=torch.int32) - rows.lengths
        keys = Keys(k, v, None, key_starts, None)

        def run(tile: Tile) -> Tensor:
            out = q.new_empty(len(q), self.heads * self.value_dim)
            self._attend_prompts(q, keys, rows, tile, 0, out)
            return out

        subject = f"{self._subject}, over up to {padded(len(q))} tokens without a cache"
        return self.run_fastest(subject, self._prompt_tiles, run)

    @cached_property
    def _subject(self) -> str:
        traits = {
            f"{self.heads} heads of {self.head_dim}": True,
            f"{self.kv_heads} KV heads": True,
            f"blocks of {self.block_size}": self.block_size,
            "an int8 cache": self.int8_cache,
            "no causal mask": not self.causal,
            "prefixes": self.prefixed,
            f"a window of {self.window}": self.window,
            "a soft cap": self.soft_cap,
            "ALiBi": self.alibi_slopes,
            "relative biases": self.relative_reach,
            "sinks": self.has_sinks,
            f"latents of {self.latent_dim}": self.latent_dim,
        }
        listed = ", ".join(trait for trait, applies in traits.items() if applies)
        return f"Triton's {ops.dtype_name(self.dtype)} attention ({listed})"

    @cached_property
    def _split_counts(self) -> dict[str, int]:
        counts = (min(tiles(programs, self.kv_heads), MOST_SPLITS) for programs in SPLIT_PROGRAMS)
        return {f"up to {count} splits": count for count in counts}

    @cached_property
    def _prompt_tiles(self) -> dict[str, Tile]:
        """The first fits every card. The tuner rules out any other that does not fit."""
        first = self._default_tile
        choices = [first]
        if self.dtype != torch.float32:
            tall = first._replace(rows=2 * first.rows, warps=8)
            choices += [tall, tall._replace(stages=3), tall._replace(keys=2 * first.keys)]
        return {f"tiles of {one.rows} x {one.keys} in {one.stages} stages": one for one in choices}

    @cached_property
    def _default_tile(self) -> Tile:
        # Exact float32 matmuls cannot use tensor cores and are unrolled into registers, so their
        # tiles are smaller.
        largest, warps = (32, 8) if self.dtype == torch.float32 else (64, 4)
        side = min(TILE_BYTES // (self._tile_depth * self.dtype.itemsize), largest)
        return Tile(side, side, warps, stages=2)

    @property
    def _tile_depth(self) -> int:
        return max(padded(self.value_dim), SMALLEST_TILE)

    @property
    def _group(self) -> int:
        return self.heads // self.kv_heads

    def _paged(
        self, q: Tensor, keys: Keys, rows: ops.AttentionMetadata, tile: Tile | None, splits: int
    ) -> Tensor:
        """`tile` is for the prompts, and is None in a step that can have none."""
        out = q.new_empty(len(q), self.heads * self.value_dim)
        # A sequence counts as decoding if its queries fit the smallest tile, as a short draft does.
        most_queries = min(max(SMALLEST_TILE // self._group, 1), len(q) - len(rows.lengths) + 1)
        if tile is not None:
            self._attend_prompts(q, keys, rows, tile, most_queries, out)
        self._attend_decoding(q, keys, rows, splits, most_queries, out)
        return out

    def _attend_prompts(
        self,
        q: Tensor,
        keys: Keys,
        rows: ops.AttentionMetadata,
        tile: Tile,
        most_queries: int,
        out: Tensor,
    ) -> None:
        """Fills in `out` for the sequences that have more than `most_queries` queries."""
        grid = len(q) * self._group // tile.rows + len(rows.lengths), self.kv_heads
        self._launch(grid, q, keys, rows, tile, most_queries, (out, None, None))

    def _attend_decoding(
        self,
        q: Tensor,
        keys: Keys,
        rows: ops.AttentionMetadata,
        splits: int,
        most_queries: int,
        out: Tensor,
    ) -> None:
        """Fills in `out` for the other sequences, which share `splits` by their lengths."""
        assert keys.block_size is not None
        sequences, most_keys = len(rows.lengths), keys.tables.numel() * keys.block_size
        # Each sequence's share is rounded up, which may add a split.
        splits = min(splits, tiles(most_keys, SHORTEST_SPLIT)) + sequences
        parts = q.new_empty(splits, most_queries, self.heads, self.value_dim, dtype=torch.float32)
        results = parts, parts.new_empty(parts.shape[:-1]), rows.lengths.new_empty(sequences, 2)
        tile = self._default_tile._replace(rows=SMALLEST_TILE)
        grid = splits, self.kv_heads, tiles(self._group, tile.rows)
        self._launch(grid, q, keys, rows, tile, most_queries, results)
        self.launch(
            "merge_splits",
            (sequences, self.heads, most_queries),
            *(*results, rows.query_starts, out),
            heads=self.heads,
            head_dim=self.value_dim,
            tile_splits=MERGE_TILE,
            tile_depth=padded(self.value_dim),
        )

    def _launch(
        self,
        grid: tuple[int, ...],
        q: Tensor,
        keys: Keys,
        rows: ops.AttentionMetadata,
        tile: Tile,
        most_queries: int,
        results: tuple[Tensor, Tensor | None, Tensor | None],
    ) -> None:
        k, v, scales, tables, block_size = keys
        slopes = None if self.alibi_slopes is None else _placed(self.alibi_slopes, q.device)
        prefixes = rows.prefixes if self.prefixed else None
        bias = None if self.relative_reach is None else rows.relative_bias
        self.launch(
            "attend",
            grid,
            *(
                q,
                k,
                None if self.latent_dim else v,
                *results,
                rows.query_starts,
                rows.lengths,
                tables,
            ),
            *(prefixes, slopes, bias, rows.sinks if self.has_sinks else None),
            *((None, None) if scales is None else (scales[0], scales[-1])),
            *(len(rows.lengths), most_queries),
            *(q.stride(0), k.stride(0), v.stride(0), tables.stride(0)),
            0 if bias is None else bias.stride(0),
            heads=self.heads,
            group=self._group,
            head_dim=self.value_dim,
            key_extra=self.head_dim - self.value_dim,
            block_size=block_size,
            scale=self.scale,
            causal=self.causal or self.prefixed,
            window=self.window,
            soft_cap=self.soft_cap,
            reach=self.relative_reach,
            shortest_split=SHORTEST_SPLIT,
            tile_rows=tile.rows,
            tile_keys=tile.keys,
            tile_depth=self._tile_depth,
            tile_extra=max(padded(self.head_dim - self.value_dim), SMALLEST_TILE),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


@cache
def _placed(slopes: tuple[float, ...], device: torch.device) -> Tensor:
    """Uploads the slopes once, in the warm-up before capture, and keeps them alive for graphs."""
    return torch.tensor(slopes, dtype=torch.float32).to(device)
