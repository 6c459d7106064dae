"""The op cases on the emulation, and more for the paths that only these kernels have."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels import gpu, triton
from polyrail.ops.cases import all_cases
from polyrail.ops.cases.quantized import AWQ, random_weight
from polyrail.ops.conformance import Case, Inputs, check
from polyrail.ops.encodings import ENCODINGS
from tests.rows.gpu_emulated.emulated import Graph

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SERVED = ops.Norm, ops.Activation, ops.Rope, ops.Attention, ops.QuantizedLinear, ops.Sample
LEFT_TO_TRITON = "attention-int8", "heads-of-512", "latent", "sinks", "clamped", "squared"
SHARED = {
    case.name: case
    for case in all_cases()
    if isinstance(case.op, SERVED)
    and "uncached" not in case.name
    and not any(variant in case.name for variant in (*LEFT_TO_TRITON, *ENCODINGS))
}
DECODING = [(1, 1), (1, 300), (1, 17), (1, 64), (1, 65)]


def decoding_cases():
    """Each size of team and of tile, and pieces of more than the least size."""
    mixed = SHARED["attention-mixed"]
    for heads, kv_heads, head_dim in ((4, 2, 8), (7, 1, 80), (2, 2, 256), (5, 1, 12), (2, 1, 255)):
        op = replace(mixed.op, heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=0.1)
        yield Case(f"{heads}x{head_dim}", op, partial(mixed.prepare, sequences=DECODING))
    yield Case("longer-pieces", mixed.op, partial(mixed.prepare, sequences=[(1, 4500)]))
    # A last tile that has fewer heads than it could, and keys on both sides of the reach.
    biased = replace(mixed.op, heads=7, kv_heads=1, relative_reach=70, soft_cap=2.0, window=200)
    yield Case("relative-odd-group", biased, partial(mixed.prepare, sequences=DECODING))
    many = replace(mixed.op, heads=32, kv_heads=32, head_dim=8)
    yield Case("one-piece", many, partial(mixed.prepare, sequences=[(1, 70)] + [(1, 2)] * 31))
    huge = replace(mixed.op, head_dim=21, block_size=400)
    yield Case("huge-blocks", huge, partial(mixed.prepare, sequences=[(1, 400)], copied=True))


def alignment_cases():
    """Widths that are whole vectors, in rows that start on a vector and in rows that do not."""

    def rows(make, width, offset):
        return make.activation(make.normal(3, width + 8))[:, offset : offset + width]

    def activation(op, make, offset):
        return partial(op, rows(make, 2 * 2056, offset))

    def norm(op, make, offset):
        weight, bias = (make.parameter(name, make.normal(op.width)) for name in ("weight", "bias"))
        return partial(op, rows(make, op.width, 0), rows(make, op.width, offset), weight, bias)

    def rope(op, make, offset):
        angles = make.floats(make.normal(3, op.rotary_dim))
        return partial(op, rows(make, 2112, 0), rows(make, 64, offset), angles)

    for offset in (0, 1):
        for op, prepare in (
            (ops.Activation(kind="silu", gated=True), activation),
            (ops.Norm(kind="layer", width=2056, eps=1e-5), norm),
            (ops.Rope(head_dim=64, rotary_dim=32), rope),
        ):
            yield Case(f"offset-{offset}", op, partial(prepare, offset=offset))
    yield Case("part-vector", ops.Rope(head_dim=64, rotary_dim=20), partial(rope, offset=0))


def sampling_cases():
    def ties(op, make, vocabulary):
        """Few distinct logits, zeros of both signs among them."""
        logits = (make.normal(12, vocabulary) - 1).round()
        settings = [
            (1.3, top_k, top_p, 0, (7 * row % 12 + 0.37) / 12)
            for row, (top_k, top_p) in enumerate([(0, 1), (vocabulary // 5, 1), (0, 0.6)] * 4)
        ]
        return partial(op, make.activation(logits), make.floats(settings))

    def boundaries(op, make):
        settings = [(1, 0, 1, 0, uniform / 4) for uniform in range(4)]
        return partial(op, make.activation(torch.zeros(4, 4)), make.floats(settings))

    def neighbours(op, make):
        """In each dtype, some of these differ from the best in the last bit only."""
        logits = torch.tensor([[1, 1 + 2.0**-bit, 1] for bit in (7, 10)])
        return partial(op, make.activation(logits), make.floats([(1, 1, 1, 0, 0)] * 2))

    def late_nan(op, make):
        logits = make.normal(2, 5000)
        logits[0, 4321] = math.nan
        return partial(op, make.activation(logits), make.floats([(1, 0, 1, 0, 0.5)] * 2))

    for vocabulary in (1, 16, 256, 4097):
        yield Case(f"ties-{vocabulary}", ops.Sample(), partial(ties, vocabulary=vocabulary))
    for prepare in (boundaries, neighbours, late_nan):
        yield Case(prepare.__name__, ops.Sample(), prepare)


def quantized_cases():
    """Each tile of tokens, more stretches than lanes, and rows that do not start on a vector."""

    def product(op, make, tokens, offset=0):
        weight = random_weight(op.quantization, op.out_features, op.in_features, make)
        x = make.activation(make.normal(tokens, op.in_features + 8))[:, offset : offset - 8]
        bias = make.parameter("bias", make.normal(op.out_features))
        return partial(op, x, op.pack_weight(weight), bias)

    def lookup(op, make):
        weight = random_weight(op.quantization, op.out_features, op.in_features, make)
        return partial(op.lookup, make.ints([13, 0, 6]), op.pack_weight(weight))

    gated = ops.Activation(kind="gelu_tanh", gated=True)
    for bits in (4, 8):
        scheme = replace(AWQ, bits=bits)
        long = ops.QuantizedLinear(
            in_features=4256, out_features=14, activation=gated, quantization=scheme
        )
        for tokens in (1, 2, 3):
            yield Case(f"long-int{bits}-{tokens}", long, partial(product, tokens=tokens))
        short = replace(long, in_features=96, activation=None)
        yield Case(f"offset-int{bits}", short, partial(product, tokens=2, offset=1))
        odd = replace(short, in_features=301, quantization=replace(scheme, reordered=True))
        yield Case(f"reordered-int{bits}-lookup", odd, lookup)
        yield Case(f"reordered-int{bits}-many", odd, partial(product, tokens=65))


OWN = [*decoding_cases(), *alignment_cases(), *quantized_cases(), *sampling_cases()]
CASES = {case.name: case for case in OWN} | SHARED


@pytest.mark.parametrize("dtype", DTYPES, ids=ops.dtype_name)
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference(card, guards, name, dtype):
    verdict = check(CASES[name], card.registry(dtype), card.torch_device)
    assert verdict.provider.removesuffix("+reference") == card.target.toolchain
    assert verdict.passed, verdict
    assert guards or name.endswith(("int4-prefill", "-many"))  # which the kernel hands over


def prepared(card, name):
    registry = card.registry(torch.float32)
    op = registry.bind(CASES[name].op)
    return op, CASES[name].prepare(op, Inputs(op, registry, card.torch_device))


def test_a_captured_decode_stays_right_as_lengths_grow(card):
    op, call = prepared(card, "attention-alibi-decode")
    q, cache, rows = call.args
    expected = call()
    lengths = torch.ones_like(rows.lengths)
    short = replace(rows, lengths=lengths, host_lengths=None, host_query_starts=None)
    with Graph() as graph:
        out = op(q, cache, short)
    graph.replay()
    assert not torch.equal(out, expected)
    lengths.copy_(rows.lengths)
    graph.replay()
    assert op.capturable
    assert torch.equal(out, expected)


def pieces_in_replay(card, lengths, window=None):
    """Captures a step of short sequences, replays it with `lengths`, and checks the result.

    Returns the number of pieces that each sequence was cut into.
    """
    reference = ops.Attention(
        heads=1, kv_heads=1, head_dim=8, scale=0.5, block_size=16, window=window
    )
    op, random = card.registry(torch.float32).bind(reference), torch.Generator().manual_seed(0)
    q = torch.randn(len(lengths), 8, generator=random)
    cache = torch.randn(op.cache_shape(64), generator=random)
    shape = len(lengths), math.ceil(max(lengths) / 16)
    tables = torch.randint(64, shape, generator=random, dtype=torch.int32)
    on_card = torch.ones(len(lengths), dtype=torch.int32)
    with Graph() as graph:
        out = op(q, cache, ops.AttentionMetadata(None, on_card, None, None, tables))
    on_card.copy_(torch.tensor(lengths))
    graph.replay()

    for length in set(lengths):  # the reference would pad them all to the longest
        alike = on_card == length
        starts = torch.arange(alike.sum() + 1)
        rows = ops.AttentionMetadata(
            starts, on_card[alike], starts.tolist(), on_card[alike].tolist(), tables[alike]
        )
        torch.testing.assert_close(out[alike], reference(q[alike], cache, rows))
    (spans,) = (tensor for tensor in graph.memory if tensor.dtype == torch.int32)
    return spans[:, 1].tolist()


@pytest.mark.parametrize("splits", [1, 120, 240])
def test_any_number_of_splits_covers_every_key(card, guards, monkeypatch, splits):
    """There are more sequences than lanes. Many of them reach one key into a further piece."""
    monkeypatch.setattr(gpu.attention, "BUSY_BLOCKS", (splits,))
    lengths = [(129, 500, 1, 65, 257)[index % 5] for index in range(66)]
    assert sum(pieces_in_replay(card, lengths, window=385)) <= len(lengths) + splits


def test_a_long_sequence_among_short_ones_gets_most_of_the_splits(card, monkeypatch):
    monkeypatch.setattr(gpu.attention, "BUSY_BLOCKS", (128,))  # what each of 8 KV heads would get
    pieces = pieces_in_replay(card, [100] * 77 + [32768] + [30] * 51)
    assert 32768 / pieces.pop(77) <= 512
    assert set(pieces) == {1}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.half(),
        lambda x: x[:-1],
        lambda x: x[:, :-1],
        lambda x: x[None],
        lambda x: x.T.contiguous().T,
        lambda x: x.to("meta"),
    ],
    ids=["dtype", "rows", "columns", "rank", "strides", "device"],
)
def test_a_wrong_tensor_is_refused(card, spoil):
    op, call = prepared(card, "norm-rms-19x77")
    x, residual, *parameters = call.args
    with pytest.raises(ValueError, match="norm needs"):
        op(x, spoil(residual), *parameters)


def test_a_wrong_cache_or_index_type_is_refused(card):
    op, call = prepared(card, "attention-decode")
    q, cache, rows = call.args
    with pytest.raises(ValueError, match="cache"):
        op(q, cache[:, ::2], rows)
    with pytest.raises(ValueError, match="int64"):
        op(q, cache, replace(rows, block_tables=rows.block_tables.long()))


def test_a_bias_of_another_reach_is_refused(card):
    op, call = prepared(card, "attention-relative-decode")
    q, cache, rows = call.args
    with pytest.raises(ValueError, match="attention needs a tensor"):
        op(q, cache, replace(rows, relative_bias=rows.relative_bias[1:-1]))


def test_a_quantised_product_refuses_a_wrong_input_or_weight(card):
    op, call = prepared(card, "quantized_linear-int4-odd-1")
    x, (codes, scales), bias = call.args
    for wrong in (x[:, 1:], (codes, scales)), (x, (codes[1:], scales)), (x, (codes, scales[:, 1:])):
        with pytest.raises(ValueError, match="quantized_linear needs"):
            op(*wrong, bias)


def test_triton_packs_a_weight_in_the_same_way(card):
    op, _ = prepared(card, "quantized_linear-int4-zeros-19")
    theirs = triton.QuantizedLinear(in_features=384, out_features=192, quantization=AWQ)
    plain = random_weight(AWQ, 192, 384, Inputs(op, None, card.torch_device))
    assert all(map(torch.equal, op.pack_weight(plain), theirs.pack_weight(plain)))


def test_attention_claims_no_extension_that_it_could_not_hand_prompts_over_with():
    assert set(gpu.Attention.extensions) <= set(triton.Attention.extensions)


def test_an_int8_cache_is_left_to_triton(card, monkeypatch, caplog):
    monkeypatch.setattr(triton.kernel, "unavailable", lambda device: None)
    monkeypatch.setattr(triton.kernel, "interpreted", lambda: False)
    kernels = [*gpu.kernels(card.target), *triton.kernels()]
    op = replace(CASES["attention-decode"].op, int8_cache=True)
    assert ops.OpRegistry(kernels, torch.float16, torch.float16, card).bind(op).provider == "triton"
    assert "does not implement int8_cache" in caplog.text


def test_no_rows_is_no_error(card):
    op, call = prepared(card, "activation-silu")
    assert op(call.args[0][:0]).shape == (0, call.args[0].shape[1])


@pytest.mark.parametrize("facts", [{"head_dim": 512}, {"block_size": None}])
def test_attention_beyond_the_kernel_falls_back_at_load(card, facts):
    op = replace(CASES["attention-decode"].op, **facts)
    assert card.registry(torch.float32).bind(op).provider == "reference"
