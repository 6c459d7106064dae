"""What the CPU's kernels promise beyond the op cases: exact bits, ties, and replays."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from polyrail import ops
from polyrail.ops.attention import round_heads
from polyrail.ops.cases.attention import unwritten
from tests.devices.cpu_support import assert_rows_are_independent, bind, ints, same_bits

GATED = ops.Activation(kind="silu", gated=True)
EXPERTS = ops.Experts(experts=6, chosen=3, width=77, inner=45, renormalised=True, activation=GATED)
ATTENTION = ops.Attention(heads=4, kv_heads=2, head_dim=24, scale=0.2)


def expert_weights(op):
    up = torch.randn(op.experts * 2 * op.inner, op.width, dtype=op.dtype)
    down = torch.randn(op.inner, op.experts * op.width, dtype=op.dtype).T
    return op.pack("up", up), op.pack("down", down)


def rows_of(op, sequences, **more):
    starts = [0, *accumulate(queries for queries, _ in sequences)]
    lengths = [keys for _, keys in sequences]
    bias = torch.arange(19.0 * op.heads).sin().view(19, -1)
    return ops.AttentionMetadata(
        ints(starts), ints(lengths), starts, lengths, relative_bias=bias, **more
    )


@pytest.mark.parametrize(
    ("op", "run"),
    [
        (ops.Add(), lambda op, x, _: op(x, x.flip(1))),
        (ops.Scale(factor=1.3, soft_cap=2), lambda op, x, factors: op(x, factors)),
        (ops.LogSoftmax(), lambda op, x, factors: op(x, factors)),
        (ops.TopK(), lambda op, x, _: op(x.round(), 8)[0]),
        (
            ops.RopeAngles(),
            lambda op, x, factors: op((factors * 999).int(), torch.ones(9), factors),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_row_does_not_depend_on_its_batch(devices, op, run):
    inputs = torch.randn(300, 77), torch.rand(300) + 0.5
    assert_rows_are_independent(bind(devices, op), run, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)
def test_a_token_does_not_depend_on_how_others_are_routed(devices, dtype):
    kernels = bind(devices, EXPERTS, dtype)
    weights = expert_weights(kernels[0])
    x, scores = torch.randn(300, 77), torch.randn(300, 6)
    scores[:, 4] += 3  # more tokens than one block holds
    scores[:, 1] -= 3
    x[5], scores[6], scores[7] = math.nan, math.nan, -math.inf
    assert_rows_are_independent(kernels, lambda op, *rows: op(*rows, *weights), x, scores)
    assert kernels[0](x, scores, *weights).isnan().any(1).nonzero().tolist() == [[5], [6], [7]]


def test_a_replay_follows_the_new_routing(devices):
    op, recorder = bind(devices, EXPERTS)[0], devices[0].recorder
    x, scores, weights = torch.randn(9, 77), torch.zeros(9, 6), expert_weights(op)
    recorder.begin()
    out = op(x, scores, *weights)
    replay = recorder.end()
    for _ in range(2):
        scores.normal_()
        replay()
        assert same_bits(out, op(x, scores, *weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)
def test_an_encoder_does_not_depend_on_its_batch(devices, dtype):
    crowded, lone = bind(devices, replace(ATTENTION, causal=False, relative_reach=9), dtype)
    lengths = [3, 270, 1, 64]
    qkv = torch.randn(sum(lengths), 192).split([96, 48, 48], dim=1)
    whole = crowded.uncached(*qkv, rows_of(crowded, [(length, length) for length in lengths]))
    for q, k, v, expected in zip(*(x.split(lengths) for x in (*qkv, whole)), strict=True):
        assert same_bits(lone.uncached(q, k, v, rows_of(lone, [(len(q), len(k))])), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)
def test_attention_after_a_prefix_does_not_depend_on_the_chunks(devices, dtype):
    op = replace(ATTENTION, prefixed=True, relative_reach=9, block_size=16)
    crowded, lone = bind(devices, op, dtype)
    q, k, v = torch.randn(300, 192).split([96, 48, 48], dim=1)
    more = {"prefixes": ints([37]), "block_tables": ints([range(19)])}
    whole = crowded.uncached(q, k, v, rows_of(op, [(300, 300)], **more))
    cache = torch.full(lone.cache_shape(19), math.nan, dtype=dtype)
    for start, end in pairwise([0, 37, 38, 255, 257, 299, 300]):
        rows = rows_of(op, [(end - start, end)], slots=ints(range(start, end)), **more)
        chunk = lone.step(q[start:end], k[start:end], v[start:end], None, cache, rows)
        assert same_bits(chunk, whole[start:end])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=ops.dtype_name)
def test_an_int8_cache_does_not_depend_on_the_chunks(devices, dtype):
    op = replace(ATTENTION, int8_cache=True, window=280, block_size=16)
    q, k, v = torch.randn(300, 192).split([96, 48, 48], dim=1)

    def run(kernel, cuts):
        cache, table, chunks = unwritten(kernel, 19, "cpu"), ints([range(19)]), []
        for start, end in pairwise(cuts):
            rows = rows_of(
                op, [(end - start, end)], slots=ints(range(start, end)), block_tables=table
            )
            chunks.append(kernel.step(q[start:end], k[start:end], v[start:end], None, cache, rows))
        return torch.cat(chunks)

    crowded, lone = bind(devices, op, dtype)
    assert same_bits(run(crowded, [0, 1, 37, 38, 255, 257, 299, 300]), run(lone, [0, 300]))


def test_an_int8_cache_rounds_ties_as_the_reference_does_and_hides_no_nan(devices):
    op = bind(devices, replace(ATTENTION, heads=2, int8_cache=True, block_size=1))[0]
    v = torch.randn(7, 48)
    v[0], v[0, ::24], v[1], v[2] = torch.arange(-23.5, 24), 127, 0, v[2] * 1e30
    v[3, 5], v[4, 30] = math.nan, -math.inf
    # A sequence of one token attends to its own value alone.
    slots = ints(range(7))
    rows = rows_of(op, [(1, 1)] * 7, slots=slots, block_tables=slots[:, None])
    out = op.step(torch.ones(7, 48), torch.ones(7, 48), v, None, unwritten(op, 7, "cpu"), rows)
    codes, scales = round_heads(v.view(7, 2, 24))
    assert codes[0, 0, 1:4].tolist() == [-22, -22, -20]
    expected = codes * scales.masked_fill(scales.isinf(), math.nan)[..., None]
    torch.testing.assert_close(out, expected.flatten(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("keys", [4, 6])
def test_lengths_that_miss_the_keys_are_refused(devices, keys):
    op, k = bind(devices, ATTENTION)[0], torch.ones(keys, 48)
    with pytest.raises(IndexError, match=r"lengths do not add up"):
        op.uncached(torch.ones(5, 96), k, k, rows_of(op, [(2, 2), (3, 3)]))


def test_a_stretch_of_one_changes_no_bit(devices):
    op, arguments = bind(devices, ops.RopeAngles())[0], (ints([1, 131071]), torch.rand(64))
    assert same_bits(op(*arguments, torch.ones(2)), op(*arguments, None))


@pytest.mark.parametrize("k", [0, 1, 8, 100, 203])
def test_the_best_come_in_the_order_of_a_stable_sort(devices, k):
    scores = torch.randn(6, 203).round()
    scores[1, :-2], scores[2], scores[3, 7::20], scores[4] = (
        -math.inf,
        -math.inf,
        math.nan,
        math.nan,
    )
    scores[5] = scores[5].sort().values
    expected = scores.sort(descending=True, stable=True)
    ids, values = bind(devices, ops.TopK())[0](scores, k)
    assert ids.tolist() == expected.indices[:, :k].tolist()
    assert same_bits(values, scores.gather(1, ids.long()))


@pytest.mark.parametrize("inputs", [7, 40, 1031, 1416, 4503])
def test_a_product_is_exact_whatever_ran_before_it(devices, inputs):
    def multiply(x, weight):
        linear = ops.Linear(in_features=weight.shape[1], out_features=len(weight))
        op = bind(devices, linear, torch.bfloat16)[1]
        return op(x, op.pack("weight", weight.bfloat16()), None)

    # Small whole numbers add up exactly, in any order. Zeros would keep the weight dense.
    weight = torch.randint(1, 9, (70, inputs)) * torch.randn(70, inputs).sign()
    for rows in (1, 16, 17, 50):
        x = torch.randint(-8, 9, (rows, inputs)).float()
        multiply(torch.full((64, 8192), math.nan), torch.full((64, 8192), math.nan))
        # torch's own product may leave AMX's registers in another shape.
        torch.ones(40, 64).bfloat16() @ torch.ones(64, 48).bfloat16()
        assert torch.equal(multiply(x, weight), x @ weight.T)
