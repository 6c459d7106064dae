"""How attention's work is divided among programs, counted in the interpreter."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from polyrail import ops
from polyrail.devices.kernels.triton import kernels
from polyrail.ops.cases.attention import paged
from polyrail.ops.conformance import Case, check
from tests.rows.triton.doubles import LaunchRecorder

ATTENTION = ops.Attention(heads=1, kv_heads=1, head_dim=16, scale=0.3, block_size=16)
REGISTRY = ops.OpRegistry(kernels(), torch.float16, torch.float16)
TILE = 64


def counted(monkeypatch, method, shape):
    """Counts, by program, the calls of one of the interpreter's ops that give this shape."""
    counts, original = Counter(), getattr(InterpreterBuilder, method)

    def counting(*arguments):
        result = original(*arguments)
        if result.data.shape == shape:
            counts[interpreter_builder.grid_idx] += 1
        return result

    monkeypatch.setattr(InterpreterBuilder, method, counting)
    return counts


def run(op, sequences):
    verdict = check(
        Case("", op, partial(paged, sequences=sequences)), REGISTRY, torch.device("cpu")
    )
    assert verdict.passed, verdict


def test_a_graph_of_short_sequences_splits_one_that_has_grown_long(monkeypatch):
    op, recorder = REGISTRY.bind(ATTENTION), LaunchRecorder(monkeypatch)
    random = torch.Generator().manual_seed(0)
    q = torch.randn(129, 16, generator=random).half()
    cache = torch.randn(op.cache_shape(2048), generator=random).half()
    starts, lengths = list(range(130)), [9] * 129
    rows = ops.AttentionMetadata(
        torch.tensor(starts).int(), torch.tensor(lengths).int(), starts, lengths
    )
    rows.block_tables = torch.randint(2048, (129, 2048), generator=random).int()
    recorder.begin()
    out = op(q, cache, rows)
    replay = recorder.end()

    rows.lengths[77] = lengths[77] = 32768
    tiles = counted(monkeypatch, "create_dot", (16, TILE))
    replay()
    assert sum(tiles.values()) == 128 + 32768 // TILE
    assert max(tiles.values()) == 3
    for row, length in enumerate(lengths):
        k, v = (
            cache[:, rows.block_tables[row, : -(-length // 16)]].flatten(1, 3)[:, :length].float()
        )
        expected = (k @ q[row].float() * op.scale).softmax(0) @ v
        assert (out[row] - expected).abs().max() < 2e-3 * expected.abs().max()


@pytest.mark.parametrize("queries", [1, 4], ids=["decoding", "draft"])
def test_a_decoding_sequence_beside_a_prompt_is_split(queries, monkeypatch):
    tiles = counted(monkeypatch, "create_dot", (16, TILE))
    run(ATTENTION, [(40, 40), (queries, 16 * TILE)])
    assert list(tiles.values()) == [2] * 8


def test_only_the_window_counts_towards_a_sequences_splits(monkeypatch):
    tiles = counted(monkeypatch, "create_dot", (16, TILE))
    run(replace(ATTENTION, window=4 * TILE), [(1, 30 * TILE)])
    assert list(tiles.values()) == [2] * 2


@pytest.mark.parametrize(
    ("changes", "visited", "masked"),
    [({}, 10, 4), ({"causal": False}, 16, 0), ({"window": 2 * TILE + 1}, 9, 6)],
    ids=["causal", "bidirectional", "window"],
)
def test_a_prompt_masks_only_the_tiles_on_an_edge(changes, visited, masked, monkeypatch):
    products = counted(monkeypatch, "create_dot", (TILE, TILE))
    masks = counted(monkeypatch, "create_select", (TILE, TILE))
    run(replace(ATTENTION, **changes), [(4 * TILE, 4 * TILE)])
    assert (products.total(), masks.total()) == (visited, masked)
