import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from polyrail.ops.attention import Attention, AttentionMetadata, round_heads
from polyrail.ops.conformance import Call, Case, Inputs
from polyrail.ops.rope import Rope

Sequences = list[tuple[int, int]]
"""For each sequence, its number of queries and of keys."""


def cases() -> Iterator[Case]:
    def uncached(
        op: Attention, make: Inputs, sequences: Sequences, prefixes: Sequence[int] = ()
    ) -> Call:
        return partial(op.uncached, *_inputs(op, make, sequences, prefixes))

    def step(op: Attention, make: Inputs) -> Call:
        """Three whole sequences, whose queries, keys and values are views of one projection."""
        assert op.block_size is not None
        size, lengths, tables = op.block_size, [1, op.block_size + 3, 2], [[3, 3], [4, 0], [1, 1]]
        starts = [0, *accumulate(lengths)]
        widths = [heads * op.head_dim for heads in (op.heads, op.kv_heads, op.kv_heads)]
        projected = torch.cat(_values(op, make, starts[-1], starts[-1]), dim=1)
        q, k, v = make.activation(projected).split(widths, dim=1)
        angle = make.normal(starts[-1], (op.rope.rotary_dim if op.rope else 0) // 2) * 3
        turns = torch.cat([angle.cos(), angle.sin()], dim=-1)
        # Rotations by multiples of 90 degrees are exact, so no key moves near a rounding tie.
        if op.int8_cache:
            turns = (turns * math.sqrt(0.5)).round()
        angles = make.floats(turns) if op.rope else None
        slots = [
            table[position // size] * size + position % size
            for table, length in zip(tables, lengths, strict=True)
            for position in range(length)
        ]
        rows = AttentionMetadata(make.ints(starts), make.ints(lengths), starts, lengths)
        rows.block_tables, rows.slots = make.ints(tables), make.ints(slots)
        return partial(op.step, q, k, v, angles, unwritten(op, 5, make.device), rows)

    op = Attention(heads=6, kv_heads=2, head_dim=64, scale=0.2, block_size=16)
    mixed = [(1, 1), (37, 37), (1, 300), (19, 290), (2, 17), (1, 64)]
    decoding = [(1, 1), (1, 300), (1, 17), (1, 64)]
    wide = replace(op, head_dim=128, scale=0.1, block_size=128)
    odd_latent = replace(op, heads=5, kv_heads=1, head_dim=51, latent_dim=45, block_size=5)
    yield Case("decode", op, partial(paged, sequences=[(1, 1500)]))
    yield Case("prefill", op, partial(paged, sequences=[(300, 300)]))
    yield Case("copied-blocks-of-128", wide, partial(paged, sequences=decoding, copied=True))
    yield Case("bidirectional-128", replace(wide, causal=False), partial(paged, sequences=mixed))
    yield Case("copied-blocks", op, partial(paged, sequences=mixed, copied=True))
    for label, variant in {
        "mixed": op,
        "heads-of-128": wide,
        "blocks-of-128": replace(op, block_size=128),
        "heads-of-256": replace(op, heads=4, head_dim=256, scale=0.06),
        "odd-heads": replace(op, heads=3, kv_heads=3, head_dim=21),
        "one-kv-head": replace(op, heads=40, kv_heads=1, head_dim=16),
        "odd-blocks": replace(op, block_size=5),
        "bidirectional": replace(op, causal=False),
        "window": replace(op, window=23),
        "soft-cap": replace(op, soft_cap=2.0),
        "alibi": replace(op, alibi_slopes=tuple(2.0**-head for head in range(1, 7))),
        "relative": replace(op, relative_reach=21),
        "sinks": replace(op, has_sinks=True, window=270),
        "heads-of-512": replace(op, heads=2, kv_heads=1, head_dim=512, scale=0.04),
        "latent": replace(op, heads=2, kv_heads=1, head_dim=576, latent_dim=512, scale=0.04),
        "odd-latent": odd_latent,
    }.items():
        yield Case(label, variant, partial(paged, sequences=mixed))
        # Many devices have a kernel of its own for steps with one query a sequence.
        yield Case(f"{label}-decode", variant, partial(paged, sequences=decoding))
    yield Case("decode-window", replace(op, window=300), partial(paged, sequences=[(1, 1500)]))
    # The first window starts on a block's first position, on its last one, and in between.
    for label, sequences in {
        "decode": [(1, 151), (1, 278), (1, 300), (1, 7)],
        "chunk": [(40, 190), (19, 296), (2, 300), (30, 30)],
    }.items():
        freed = partial(paged, sequences=sequences, freed=True)
        yield Case(f"window-freed-{label}", replace(op, window=23), freed)
    both_ways = replace(op, causal=False)
    # An image's tokens see one another, and the keys before them that are within the window.
    images = partial(paged, sequences=[(16, 40), (64, 300), (9, 9), (1, 70)], freed=True)
    yield Case("window-bidirectional", replace(both_ways, window=23), images)
    relative = replace(both_ways, relative_reach=21)
    yield Case("relative-bidirectional", relative, partial(paged, sequences=mixed))
    # In cross-attention the keys are another sequence's, so the queries may outnumber them.
    yield Case("cross", both_ways, partial(paged, sequences=[(9, 4), (2, 33), (70, 1), (40, 17)]))
    prefixed = replace(op, prefixed=True)
    for label, sequences, prefixes in (
        ("prefixed", [*mixed, (300, 300), (5, 5)], [1, 20, 120, 0, 15, 63, 270, 5]),
        ("prefixed-decode", decoding, [1, 299, 0, 30]),
    ):
        yield Case(label, prefixed, partial(paged, sequences=sequences, prefixes=prefixes))
    yield Case("step", op, step)
    yield Case("step-rope", replace(wide, rope=Rope(head_dim=128, rotary_dim=128)), step)
    partial_rope = Rope(head_dim=64, rotary_dim=32, interleaved=True)
    yield Case("step-partial-rope", replace(op, rope=partial_rope), step)

    int8 = replace(op, int8_cache=True)
    turned = replace(int8, head_dim=128, scale=0.1, rope=Rope(head_dim=128, rotary_dim=128))
    odd = replace(int8, heads=3, kv_heads=3, head_dim=21, block_size=5)
    variants = replace(int8, window=270, soft_cap=2.0, alibi_slopes=(0.01, 0.5) * 3)
    variants = replace(variants, relative_reach=21, prefixed=True)
    chunks = [(1, 1), (21, 21), (3, 290)]
    yield Case("int8-mixed", int8, partial(paged, sequences=chunks))
    yield Case("int8-copied-decode", int8, partial(paged, sequences=decoding, copied=True))
    yield Case("int8-odd-heads", odd, partial(paged, sequences=[(9, 33), (1, 7)], copied=True))
    yield Case("int8-variants", variants, partial(paged, sequences=chunks, prefixes=[1, 20, 120]))
    yield Case(
        "int8-cross", replace(int8, causal=False), partial(paged, sequences=[(9, 4), (2, 33)])
    )
    freed = partial(paged, sequences=[(1, 55), (9, 78)], freed=True)
    yield Case("int8-window-freed", replace(int8, window=23), freed)
    yield Case("int8-step-rope", turned, step)
    yield Case(
        "int8-latent", replace(odd_latent, int8_cache=True), partial(paged, sequences=chunks)
    )

    no_cache = replace(op, block_size=None)
    yield Case("uncached", no_cache, partial(uncached, sequences=[(9, 9), (40, 40), (1, 1)]))
    both = replace(odd_latent, has_sinks=True, block_size=None)
    yield Case("uncached-latent-sinks", both, partial(uncached, sequences=[(9, 9), (40, 40)]))
    cross = replace(no_cache, causal=False)
    yield Case("uncached-cross", cross, partial(uncached, sequences=[(9, 4), (2, 33)]))
    sources = [(150, 150), (1, 1), (64, 64), (33, 33)]
    yield Case("uncached-encoder", cross, partial(uncached, sequences=sources))
    biased = replace(cross, relative_reach=21)
    yield Case("uncached-relative", biased, partial(uncached, sequences=sources))
    yield Case(
        "uncached-prefixed",
        replace(no_cache, prefixed=True),
        partial(uncached, sequences=sources, prefixes=[70, 1, 0, 33]),
    )


def paged(
    op: Attention,
    make: Inputs,
    sequences: Sequences,
    copied: bool = False,
    prefixes: Sequence[int] = (),
    freed: bool = False,
) -> Call:
    """Scatters the sequences over the blocks of a cache that is otherwise full of NaN.

    With `copied`, the call reads copies of the blocks. With `freed`, the table entries that lie
    wholly before the sliding window point at blocks of NaN.
    """
    assert op.block_size is not None
    size = op.block_size
    q, k, v, rows = _inputs(op, make, sequences, prefixes)
    width = math.ceil(max(rows.host_lengths) / size)
    blocks = make.permutation(2 * len(sequences) * width)
    written, copies = blocks[::2], blocks[1::2]
    slots = [
        written[sequence * width + position // size] * size + position % size
        for sequence, length in enumerate(rows.host_lengths)
        for position in range(length)
    ]
    cache = unwritten(op, len(blocks), make.device)
    op.write(cache, k, v, make.ints(slots))
    if copied:
        op.copy_blocks(cache, make.ints(written), make.ints(copies))
    tables, others = (copies, written) if copied else (written, copies)
    if freed:
        assert op.window is not None
        assert not copied, "the other blocks must still hold NaN"
        for sequence, (queries, keys) in enumerate(sequences):
            first_visible = max(0, keys - queries + 1 - op.window)
            stale = slice(sequence * width, sequence * width + first_visible // size)
            tables[stale] = others[stale]
    rows.block_tables = make.ints(tables).view(-1, width)
    return partial(op, q, cache, rows)


def unwritten(op: Attention, blocks: int, device: torch.device) -> Tensor:
    """Returns a cache full of NaN. In an int8 cache, bytes of -1 make every scale NaN."""
    filling = -1 if op.int8_cache else math.nan
    return torch.full(op.cache_shape(blocks), filling, dtype=op.cache_dtype, device=device)


def _inputs(
    op: Attention, make: Inputs, sequences: Sequences, prefixes: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, AttentionMetadata]:
    starts = [0, *accumulate(queries for queries, _ in sequences)]
    lengths = [keys for _, keys in sequences]
    q, k, v = map(make.activation, _values(op, make, starts[-1], sum(lengths)))
    rows = AttentionMetadata(make.ints(starts), make.ints(lengths), starts, lengths)
    if op.prefixed:
        rows.prefixes = make.ints(prefixes)
    if op.relative_reach is not None:
        rows.relative_bias = make.activation(make.normal(2 * op.relative_reach + 1, op.heads) * 2)
    if op.has_sinks:
        rows.sinks = make.floats(make.normal(op.heads) * 2 + 2)
    return q, k, v, rows


def _values(op: Attention, make: Inputs, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    q = make.normal(queries, op.heads, op.head_dim)
    k, v = (make.normal(keys, op.kv_heads, op.head_dim) for _ in "kv")
    if op.int8_cache:
        # An outlier channel makes the scale coarse, so a code that is off by one shows in any
        # dtype.
        q[..., 1], k[..., 1] = q[..., 1] / 64, k[..., 1] * 64
        k[3::7], v[5::7] = 0, 0  # heads with a scale of zero
        k, v = _clear_of_ties(k), _clear_of_ties(v)
    return q.flatten(1), k.flatten(1), v.flatten(1)


def _clear_of_ties(x: Tensor) -> Tensor:
    """Makes values that are exact in every dtype, and far from any tie of the int8 rounding."""
    x = x.bfloat16().float()
    codes, scales = round_heads(x)
    return x.masked_fill((x - codes * scales[..., None]).abs() > 0.49 * scales[..., None], 0)
