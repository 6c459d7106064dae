"""The op cases, the limits that depend on a call's values, and the fallbacks at load."""

import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from polyrail import ops
from polyrail.devices.accelerator import GraphRecorder
from polyrail.devices.vendors.ascend import vendor
from polyrail.ops.cases import all_cases
from polyrail.ops.conformance import Case, check
from tests.rows.ascend.doubles import A2, A3, P310, UNKNOWN, calls

CASES = {case.name: case for case in all_cases()}
PAGED = [name for name, case in CASES.items() if getattr(case.op, "block_size", None)]
QUANTIZED = (ops.QuantizedLinear, ops.QuantizedExperts)
VENDOR_OPS = (
    ops.Attention,
    ops.Experts,
    ops.Norm,
    ops.Activation,
    ops.Rope,
    ops.Sample,
    *QUANTIZED,
)
IN_A_GRAPH = (ops.Add, ops.Experts, ops.RopeAngles, ops.Scale)
BEYOND_THE_VENDOR = (
    *("odd-heads", "one-kv-head", "heads-of-256", "10of10"),
    *("window", "soft-cap", "alibi", "relative", "prefixed", "attention-int8"),
    *("quantized_experts-int4-zeros", "quantized_experts-int8"),
)
ATTENTION = ops.Attention(heads=4, kv_heads=2, head_dim=128, scale=0.1, block_size=128)
EXPERTS = CASES["experts-2-of-8"].op
FUSED = "npu_fused_infer_attention_score"


def passes(case, device, dtype=torch.float16):
    """Returns what served the case."""
    verdict = check(case, device.registry(dtype), device.torch_device)
    assert verdict.passed, verdict
    return verdict.provider


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=ops.dtype_name)
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference(ascend, name, dtype):
    case = CASES[name]
    if name in PAGED:
        case = replace(case, op=replace(case.op, block_size=128))
    provider = passes(case, ascend(), dtype)
    if not isinstance(case.op, VENDOR_OPS):
        assert provider == "torch"
    elif any(variant in name for variant in BEYOND_THE_VENDOR):
        assert provider == "reference"
    else:
        assert provider == "torch-npu"


def recorded(case, recorder):
    """The same case, whose call is only recorded, and gives its result by a replay."""

    def prepare(op, make):
        call = case.prepare(op, make)
        if op.device is None:  # the oracle
            return call
        recorder.begin()
        try:
            result = call()
        finally:
            replay = recorder.end()
        replay()
        return lambda: result

    return replace(case, prepare=prepare)


@pytest.mark.parametrize("name", [name for name in CASES if isinstance(CASES[name].op, IN_A_GRAPH)])
def test_an_op_of_the_forward_pass_can_be_recorded(ascend, name):
    device = ascend()
    assert device.registry(torch.float16).bind(CASES[name].op).capturable
    passes(recorded(CASES[name], device.recorder), device)


def test_the_reference_experts_could_not_be_recorded(ascend):
    device = ascend(P310)
    with pytest.raises(RuntimeError, match="during a capture"):
        passes(recorded(CASES["experts-odd"], GraphRecorder(torch.npu, torch.npu.NPUGraph)), device)


@pytest.mark.parametrize("chip", [A2, A3, P310, UNKNOWN])
@pytest.mark.parametrize(
    "name",
    [name for name in CASES if name not in PAGED and not isinstance(CASES[name].op, QUANTIZED)],
)
def test_float32_holds_on_every_chip(ascend, name, chip):
    """Only this tolerance tells the two forms of GELU apart."""
    passes(CASES[name], ascend(chip), torch.float32)


def test_torchs_gelu_would_be_wrong(ascend):
    device = ascend()
    references = device.registry(torch.float32, reference=True)
    assert not check(CASES["activation-gelu"], references, device.torch_device).passed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("top_p", [1, 0.7, 0.05])
@pytest.mark.parametrize("spacing", [2**-20, 1], ids=["distinct", "ties"])
def test_sampling_takes_any_top_k_and_keeps_ties(ascend, dtype, top_p, spacing):
    device = ascend()

    def prepare(op, make):
        ks = [0, 1, 2, 1024, 1025, 1500, 2999, 3000, 9999]
        settings = [(3, k, top_p, 0, (draw + 0.37) / 8) for k in ks for draw in range(8)]
        logits = (make.normal(len(settings), 3000) * 2 / spacing).round() * spacing
        call = partial(op, make.activation(logits), make.floats(settings))

        def without_waiting():
            syncs = torch.npu.syncs
            tokens = call()
            assert torch.npu.syncs == syncs
            return tokens

        return without_waiting

    assert passes(Case("", ops.Sample(), prepare), device, dtype) == "torch-npu"
    assert calls["npu_top_k_top_p"] == 1


def sharing_blocks(op, make, lengths, blocks):
    """Decoding sequences, all of which read the cache's blocks in turn."""
    slots = blocks * op.block_size
    cache = torch.full(op.cache_shape(blocks), math.nan, dtype=op.dtype, device=make.device)
    k, v = (make.activation(make.normal(slots, op.kv_heads * op.head_dim)) for _ in "kv")
    op.write(cache, k, v, make.ints(range(slots)))
    starts = list(range(len(lengths) + 1))
    table = [block % blocks for block in range(math.ceil(max(lengths) / op.block_size))]
    tables = make.ints([table] * len(lengths))
    rows = ops.AttentionMetadata(make.ints(starts), make.ints(lengths), starts, lengths, tables)
    q = make.activation(make.normal(len(lengths), op.heads * op.head_dim))
    return partial(op, q, cache, rows)


@pytest.mark.parametrize(
    ("lengths", "blocks", "fused_calls"),
    [([130, 3], 3, 1), ([130, 3, 256, 200, 1], 3, 3), ([262145], 2, 0)],
    ids=["fits", "more-blocks-read-than-held", "too-long"],
)
def test_attention_stays_within_what_one_call_takes(ascend, lengths, blocks, fused_calls):
    op = replace(ATTENTION, heads=1, kv_heads=1, head_dim=64)
    case = Case("", op, partial(sharing_blocks, lengths=lengths, blocks=blocks))
    assert passes(case, ascend()) == "torch-npu"
    assert calls[FUSED] == fused_calls


def test_attention_splits_more_than_4096_sequences(ascend):
    count, device = 4097, ascend()
    op = device.registry(torch.float16).bind(replace(ATTENTION, heads=1, kv_heads=1, head_dim=64))
    cache = torch.empty(op.cache_shape(count), dtype=op.dtype, device=device.torch_device)
    v = torch.randn(count, 64).half()
    starts, lengths = list(range(count + 1)), [1] * count
    ints = partial(device.upload, dtype=torch.int32)
    rows = ops.AttentionMetadata(ints(starts), ints(lengths), starts, lengths)
    rows.block_tables, rows.slots = ints(starts[:-1])[:, None], ints(starts[:-1]) * 128
    placed = v.to(device.torch_device)
    assert torch.equal(op.step(placed, placed, placed, None, cache, rows).cpu(), v)
    assert calls[FUSED] == 2


@pytest.mark.parametrize(
    ("op", "chip", "dtype", "reason"),
    [
        (ATTENTION, P310, torch.float16, "this chip is 310P"),
        (ATTENTION, UNKNOWN, torch.float16, "this chip is SoC 104"),
        (ATTENTION, A2, torch.float32, "not float32"),
        (replace(ATTENTION, head_dim=80), A2, torch.float16, "heads of 80"),
        (replace(ATTENTION, head_dim=256), A3, torch.bfloat16, "heads of 256"),
        (replace(ATTENTION, heads=65, kv_heads=1), A2, torch.float16, "64 to a KV head"),
        (replace(ATTENTION, heads=257, kv_heads=257), A2, torch.float16, "256 heads at most"),
        (replace(ATTENTION, block_size=16), A2, torch.float16, "blocks of 128 tokens, not 16"),
        (ops.Rope(head_dim=80, rotary_dim=32), A2, torch.float16, "multiples of 32"),
        (ops.Rope(head_dim=64, rotary_dim=16), A2, torch.float16, "multiples of 32"),
        (ops.Rope(head_dim=128, rotary_dim=128), P310, torch.float16, "this chip is 310P"),
        (replace(ATTENTION, prefixed=True), A2, torch.float16, "does not implement prefixed"),
        (EXPERTS, P310, torch.float16, "this chip is 310P"),
        (replace(EXPERTS, experts=1025), A2, torch.float16, "from 2 to 1024 experts"),
        (replace(EXPERTS, inner=65536), A2, torch.float16, "rows of 65535"),
        (ops.Sample(), P310, torch.float16, "this chip is 310P"),
    ],
)
def test_what_is_beyond_the_vendor_falls_back_at_load(ascend, caplog, op, chip, dtype, reason):
    assert ascend(chip).registry(dtype).bind(op).provider == "reference"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("op", "name", "schema"),
    [
        (ATTENTION, "npu_scatter_pa_kv_cache", "f(Tensor key, *, Tensor? seq_lens=None) -> ()"),
        (ops.Sample(), "npu_top_k_top_p", "f(Tensor logits, Tensor p, Tensor k) -> Tensor"),
        (ops.Rope(head_dim=128, rotary_dim=128), "npu_mrope", None),
        (EXPERTS, "npu_moe_init_routing_v2", None),
    ],
)
def test_an_older_release_falls_back_at_load(ascend, caplog, monkeypatch, op, name, schema):
    older = SimpleNamespace(**{FUSED: getattr(torch.ops.npu, FUSED)})
    if schema:
        overload = SimpleNamespace(_schema=torch._C.parse_schema(schema))
        setattr(older, name, SimpleNamespace(default=overload))
    monkeypatch.setattr(vendor, "npu", older)
    assert ascend().registry(torch.float16).bind(op).provider == "reference"
    assert name in caplog.text
    assert "upgrade torch-npu" in caplog.text
