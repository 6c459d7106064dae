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
from polyrail.ops.cases.attention import paged
from polyrail.ops.conformance import Case, check
from polyrail.ops.encodings import ENCODINGS
from polyrail.ops.recurrent import Recurrent
from tests.rows.ascend import wheel
from tests.rows.ascend.doubles import A2, A3, A950, P310, UNKNOWN, calls

CASES = {case.name: case for case in all_cases()}
PAGED = [name for name, case in CASES.items() if getattr(case.op, "block_size", None)]
QUANTIZED = (ops.QuantizedLinear, ops.QuantizedExperts)
VENDOR_OPS = (
    ops.Attention,
    ops.Experts,
    ops.Norm,
    ops.Activation,
    ops.Rope,
    *QUANTIZED,
)
ONLY_IN_TRITON = (
    Recurrent,
    ops.Router,
    ops.LatentProjection,
    ops.SegmentedLora,
    ops.GroupedNorm,
    ops.Gate,
    ops.Concat,
)
IN_A_GRAPH = (ops.Add, ops.Experts, ops.RopeAngles, ops.Scale)
BEYOND_THE_VENDOR = (
    *("odd-heads", "10of10", "soft-cap", "alibi", "relative", "prefixed", "attention-int8"),
    *("quantized_experts-int4-zeros", "quantized_experts-int8"),
    *("clamped", "squared-relu", "latent", "sinks", "experts-biased"),
    *("window-bidirectional", *ENCODINGS),
)
ATTENTION = ops.Attention(heads=4, kv_heads=2, head_dim=128, scale=0.1, block_size=128)
EXPERTS = CASES["experts-2-of-8"].op
FUSED, DECODING = "npu_fused_infer_attention_score", "npu_incre_flash_attention"
WRITE = "npu_scatter_pa_kv_cache"
DECODE_ONLY = "torch-npu+reference"


def in_blocks_of_128(name, **settings):
    return replace(CASES[name], op=replace(CASES[name].op, block_size=128, **settings))


def passes(case, device, dtype=torch.float16):
    """Returns what served the case."""
    verdict = check(case, device.registry(dtype), device.torch_device)
    assert verdict.passed, verdict
    return verdict.provider


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=ops.dtype_name)
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference(ascend, name, dtype):
    case = in_blocks_of_128(name) if name in PAGED else CASES[name]
    provider = passes(case, ascend(), dtype)
    if not isinstance(case.op, VENDOR_OPS):
        assert provider == ("reference" if isinstance(case.op, ONLY_IN_TRITON) else "torch")
    elif any(variant in name for variant in BEYOND_THE_VENDOR):
        assert provider == "reference"
    elif "one-kv-head" in name or "heads-of-512" in name:  # the first has heads of 16
        assert provider == DECODE_ONLY
    else:
        assert provider == "torch-npu"


def recorded(case, recorder):
    """The same case, whose call is only recorded, and gives its result by a replay."""

    def prepare(op, make):
        call = case.prepare(op, make)
        if op.device is None:  # the oracle
            return call
        with recorder.warming_up():
            call()
        recorder.begin()
        try:
            result = call()
        finally:
            replay = recorder.end()
        replay()
        return lambda: result

    return replace(case, prepare=prepare)


@pytest.mark.parametrize(
    "name",
    [name for name in CASES if isinstance(CASES[name].op, IN_A_GRAPH) and "biased" not in name],
)
def test_an_op_of_the_forward_pass_can_be_recorded(ascend, name):
    device = ascend()
    assert device.registry(torch.float16).bind(CASES[name].op).capturable
    passes(recorded(CASES[name], device.recorder), device)


def test_the_reference_experts_could_not_be_recorded(ascend):
    device = ascend(P310)
    with pytest.raises(RuntimeError, match="during a capture"):
        passes(recorded(CASES["experts-odd"], GraphRecorder(torch.npu, torch.npu.NPUGraph)), device)


@pytest.mark.parametrize("chip", [A2, A3, A950, P310, UNKNOWN])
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


def test_sampling_never_waits_for_the_device(ascend):
    device = ascend()
    sample = device.registry(torch.float16).bind(ops.Sample())
    logits = torch.randn(2, 3000).half().to(device.torch_device)
    settings = device.upload([(1, 2000, 0.9, 0, 0.5), (0, 0, 1, 0, 0)], torch.float32)
    syncs = torch.npu.syncs
    sample(logits, settings)
    assert torch.npu.syncs == syncs


@pytest.mark.parametrize("chip", [A2, A950])
def test_the_cache_write_is_fused_where_the_release_takes_the_layout(ascend, chip):
    assert passes(CASES["attention-step-rope"], ascend(chip)) == "torch-npu"
    assert (calls[FUSED], calls[WRITE]) == (1, 0 if wheel.VERSION.startswith("2.9.") else 1)


@pytest.mark.parametrize("window", [1, 128, 129, 130])
def test_a_window_ends_on_the_right_key_at_a_blocks_edge(ascend, window):
    freed = partial(paged, sequences=[(1, 256), (1, 257), (3, 258), (140, 400)], freed=True)
    assert passes(Case("", replace(ATTENTION, window=window), freed), ascend()) == "torch-npu"


def test_a_window_applies_without_a_cache(ascend):
    case = CASES["attention-uncached"]
    assert passes(replace(case, op=replace(case.op, window=7)), ascend()) == "torch-npu"


@pytest.mark.parametrize(("chip", "head_dim"), [(P310, 128), (A2, 80)])
@pytest.mark.parametrize(("name", "fused_calls"), [("mixed-decode", 1), ("mixed", 0)])
def test_decoding_is_fused_where_prefill_cannot_be(ascend, chip, head_dim, name, fused_calls):
    case = in_blocks_of_128(f"attention-{name}", head_dim=head_dim)
    assert passes(case, ascend(chip)) == DECODE_ONLY
    assert calls[DECODING] == fused_calls


def test_a_310p_splits_more_than_256_sequences(ascend):
    op = replace(ATTENTION, heads=1, kv_heads=1, head_dim=16)
    case = Case("", op, partial(paged, sequences=[(1, 2)] * 257))
    assert passes(case, ascend(P310)) == DECODE_ONLY
    assert calls[DECODING] == 2


@pytest.mark.parametrize("chip", [A950, P310])
def test_whole_heads_are_rotated_on_chips_without_the_general_op(ascend, chip):
    def prepare(op, make):
        q, k = make.activation(make.normal(5, 3 * 64)).split([128, 64], dim=1)
        angles = make.normal(5, 32) * 3
        return partial(op, q, k, make.floats(torch.cat([angles.cos(), angles.sin()], dim=1)))

    passes(Case("", ops.Rope(head_dim=64, rotary_dim=64), prepare), ascend(chip))
    assert calls["npu_apply_rotary_pos_emb"] == 1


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
        (replace(ATTENTION, window=9), P310, torch.float16, "has no sliding window"),
        (replace(ATTENTION, block_size=None), P310, torch.float16, "needs a KV cache"),
        (replace(ATTENTION, window=9, causal=False), A2, torch.float16, "looks ahead"),
        (ATTENTION, UNKNOWN, torch.float16, "this chip is SoC 104"),
        (ATTENTION, A2, torch.float32, "not float32"),
        (replace(ATTENTION, head_dim=80), A3, torch.float16, "heads of 80"),
        (replace(ATTENTION, head_dim=72), A2, torch.bfloat16, "multiples of 16"),
        (replace(ATTENTION, heads=65, kv_heads=1), A2, torch.float16, "64 to a KV head"),
        (replace(ATTENTION, heads=257, kv_heads=257), A2, torch.float16, "256 heads at most"),
        (replace(ATTENTION, block_size=16), A2, torch.float16, "blocks of 128 tokens, not 16"),
        (ops.Rope(head_dim=80, rotary_dim=32), A2, torch.float16, "multiples of 32"),
        (ops.Rope(head_dim=64, rotary_dim=16), A2, torch.float16, "multiples of 32"),
        (ops.Rope(head_dim=128, rotary_dim=64), P310, torch.float16, "this chip is 310P"),
        (replace(ATTENTION, prefixed=True), A2, torch.float16, "does not implement prefixed"),
        (EXPERTS, P310, torch.float16, "this chip is 310P"),
        (replace(EXPERTS, experts=1025), A2, torch.float16, "from 2 to 1024 experts"),
        (replace(EXPERTS, inner=65536), A2, torch.float16, "rows of 65535"),
    ],
)
def test_what_is_beyond_the_vendor_falls_back_at_load(ascend, caplog, op, chip, dtype, reason):
    assert ascend(chip).registry(dtype).bind(op).provider == "reference"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("op", "name", "schema"),
    [
        (ops.Rope(head_dim=128, rotary_dim=64), "npu_mrope", None),
        (EXPERTS, "npu_moe_init_routing_v2", None),
        (EXPERTS, "npu_grouped_matmul", "f(Tensor[] x, Tensor[] weight) -> Tensor[]"),
    ],
)
def test_an_older_release_falls_back_at_load(ascend, caplog, monkeypatch, op, name, schema):
    others = {"npu_moe_init_routing_v2", "npu_grouped_matmul"} - {name}
    older = SimpleNamespace(**{other: getattr(torch.ops.npu, other) for other in others})
    if schema:
        overload = SimpleNamespace(_schema=torch._C.parse_schema(schema))
        setattr(older, name, SimpleNamespace(default=overload))
    monkeypatch.setattr(vendor, "npu", older)
    assert ascend().registry(torch.float16).bind(op).provider == "reference"
    assert name in caplog.text
    assert "upgrade torch-npu" in caplog.text
