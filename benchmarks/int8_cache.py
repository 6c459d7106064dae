"""The CPU's attention over an int8 KV cache, as a multiple of its speed over a bfloat16 one.

The two take turns, and each keeps its best round. A round of decoding reads several layers'
caches, so that they come from memory as they do in a model.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from timeit import timeit

import torch

from polyrail import ops
from polyrail.devices import Device, open_device

SHAPES = {"SmolLM2-360M": (15, 5, 64), "SmolLM2-1.7B": (32, 32, 64), "Llama-3-8B": (32, 8, 128)}
BLOCK_SIZE, DECODED_VALUES, ROUNDS = 16, 2**26, 9

ints = partial(torch.tensor, dtype=torch.int32)


def round_of(op: ops.Attention, queries: int, keys: int) -> Callable[[], object]:
    q, k = (
        torch.randn(queries, op.heads * op.head_dim),
        torch.randn(keys, op.kv_heads * op.head_dim),
    )
    blocks = keys // BLOCK_SIZE
    cache = torch.empty(op.cache_shape(blocks), dtype=op.cache_dtype)
    op.write(cache, k, k, ints(range(keys)))
    layers = max(1, DECODED_VALUES // k.numel()) if queries == 1 else 1
    caches = [cache.clone() for _ in range(layers)]
    rows = ops.AttentionMetadata(
        ints([0, queries]), ints([keys]), [0, queries], [keys], ints([range(blocks)])
    )
    return lambda: [op(q, cache, rows) for cache in caches]


def speedup(device: Device, op: ops.Attention, queries: int, keys: int) -> float:
    bind = device.registry(torch.bfloat16).bind
    both = [round_of(bind(replace(op, int8_cache=int8)), queries, keys) for int8 in (False, True)]
    seconds = torch.tensor([[timeit(run, number=1) for run in both] for _ in range(ROUNDS)])
    bfloat16, int8 = seconds.amin(0)
    return float(bfloat16 / int8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=8192, help=f"a multiple of {BLOCK_SIZE}")
    keys = parser.parse_args().keys
    with closing(open_device("cpu")) as device:
        print(f"| {device.description} | decode | a chunk of 64 |\n|---|---|---|")
        for name, (heads, kv_heads, dim) in SHAPES.items():
            op = ops.Attention(
                heads=heads, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5, block_size=BLOCK_SIZE
            )
            decode, chunk = (speedup(device, op, queries, keys) for queries in (1, 64))
            print(f"| {name} | {decode:.2f} | {chunk:.2f} |", flush=True)


if __name__ == "__main__":
    main()
