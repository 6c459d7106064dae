"""The kernels' results, in Triton's interpreter."""

import math
import mmap
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from polyrail import DeviceError, Engine, SamplingParams, ops
from polyrail.devices import Device, Finding, Probe, discovery
from polyrail.devices.kernels.triton import kernels
from polyrail.ops.cases import all_cases
from polyrail.ops.cases.attention import paged
from polyrail.ops.cases.quantized import AWQ, random_weight
from polyrail.ops.conformance import Case, check
from polyrail.ops.recurrent import Recurrent
from tests.rows import wirings
from tests.rows.triton.doubles import LaunchRecorder
from tests.tiny import write_tiny

HOST = torch.device("cpu")
SERVED = (ops.Attention, ops.Experts, ops.Norm, ops.Rope, ops.Activation)
SERVED += (ops.QuantizedLinear, ops.QuantizedExperts, ops.Sample, ops.Router, ops.LatentProjection)
SERVED += (ops.GroupedNorm, ops.Gate, ops.Concat, Recurrent, ops.SegmentedLora)
ATTENTION = ops.Attention(heads=6, kv_heads=2, head_dim=64, scale=0.2, block_size=16)
EXPERTS = ops.Experts(
    experts=3,
    chosen=2,
    width=24,
    inner=8,
    renormalised=True,
    activation=ops.Activation(kind="silu", gated=True),
)


def edge_cases():
    """Where this tiling has edges that the shared cases miss."""
    everything = replace(ATTENTION, window=270, soft_cap=2.0, alibi_slopes=(0.01, 0.5) * 3)
    everything = replace(everything, relative_reach=260, prefixed=True)
    decoding = [(1, 1), (1, 530), (1, 17)]
    for label, (op, sequences) in {
        "uneven-splits": (ATTENTION, decoding),
        "every-variant-split": (everything, decoding),
        "group-wider-than-a-tile": (replace(ATTENTION, heads=19, kv_heads=1), [(1, 9), (1, 40)]),
        "window-of-one": (replace(ATTENTION, heads=1, kv_heads=1, window=1), [(70, 75)]),
        "bidirectional-window": (replace(ATTENTION, causal=False, window=3), [(9, 40)]),
        "drafts": (replace(ATTENTION, window=130), [(5, 257), (6, 300), (1, 200), (2, 129)]),
        "every-variant-chunk": (everything, [(2, 2), (30, 300), (70, 70)]),
    }.items():
        yield Case(label, op, partial(paged, sequences=sequences, prefixes=[1, 290, 17]))

    def experts(op, make, scores):
        x = make.activation(make.normal(len(scores), op.width))
        up = make.parameter("up", make.normal(op.experts * 2 * op.inner, op.width))
        down = make.parameter("down", make.normal(op.experts * op.width, op.inner))
        return partial(op, x, make.activation(torch.tensor(scores)), up, down)

    for label, scores in {
        # A padding row may hold anything, and must neither stray nor spoil its neighbours.
        "not-finite": [[0, math.nan, 1], [2, 1, 3], [math.nan] * 3, [-math.inf, 0, -math.inf]],
        "whole-tiles": [[1.0, 0, 2]] * 16,
        "one-past-a-tile": [[1.0, 0, 2]] * 16 + [[0, 1, 2]],
    }.items():
        yield Case(label, EXPERTS, partial(experts, scores=scores))

    def product_and_lookup(op, make):
        weight = op.pack_weight(random_weight(op.quantization, 140, op.in_features, make))
        x, ids = make.activation(make.normal(33, op.in_features)), make.ints([139, 0])
        bias = make.parameter("bias", make.normal(140))
        return lambda: (op(x, weight, bias), op.lookup(ids, weight))

    # A taller tile, a second tile of lookup, and groups that no tile is a multiple of.
    for bits, inputs in (4, 1030), (8, 200):
        scheme = replace(AWQ, bits=bits, group_size=96, reordered=True)
        op = ops.QuantizedLinear(
            in_features=inputs, out_features=140, activation=EXPERTS.activation, quantization=scheme
        )
        yield Case(f"int{bits}-every-variant", op, product_and_lookup)


CASES = [case for case in all_cases() if isinstance(case.op, SERVED)] + list(edge_cases())


def registry(dtype, wide=True):
    return ops.OpRegistry(kernels(wide_indices=wide), dtype, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=ops.dtype_name)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernel_matches_reference(case, dtype):
    verdict = check(case, registry(dtype), HOST)
    assert verdict.passed, verdict
    overflows_a_tile = dtype == torch.float32 and getattr(case.op, "value_dim", 0) > 256
    assert verdict.provider == ("reference" if overflows_a_tile else "triton")


def test_more_sequences_than_one_search_covers():
    op = replace(ATTENTION, heads=1, kv_heads=1, head_dim=16)
    case = Case("crowd", op, partial(paged, sequences=[(1, 2)] * 258 + [(1, 200), (17, 20)]))
    assert check(case, registry(torch.float32), HOST).passed


def test_groups_are_listed_across_tiles_of_choices(monkeypatch):
    monkeypatch.setattr("polyrail.devices.kernels.triton.experts.ROW_TILE", 16)
    (case,) = (case for case in CASES if case.name == "experts-one-past-a-tile")
    assert check(case, registry(torch.float32), HOST).passed


def test_wide_indices_reach_past_32_bits():
    op = registry(torch.float16).bind(ATTENTION)
    blocks = 2**31 // (16 * 128) + 1
    shape = op.cache_shape(blocks)
    no_reserve = 0x4000  # 8 GiB of addresses, of which two pages are touched
    memory = mmap.mmap(-1, 2 * np.prod(shape), flags=mmap.MAP_PRIVATE | no_reserve)
    cache = torch.frombuffer(memory, dtype=torch.float16).view(shape)
    q, k, v = torch.randn(1, 640).half().split([384, 128, 128], dim=1)
    ints = partial(torch.tensor, dtype=torch.int32)
    last = blocks - 1
    rows = ops.AttentionMetadata(
        ints([0, 1]), ints([1]), [0, 1], [1], ints([[last]]), ints([16 * last])
    )
    out = op.step(q, k, v, None, cache, rows)
    assert torch.equal(cache[1, last, 0].flatten(), v[0])
    assert torch.equal(out.view(2, 3, 64), v.view(2, 1, 64).expand(2, 3, 64))


def test_narrow_indices_refuse_what_they_cannot_reach():
    narrow = registry(torch.float16, wide=False)
    attention, most = narrow.bind(ATTENTION), 2**31 // (16 * 128)
    assert attention.cache_shape(most) == ATTENTION.cache_shape(most)
    with pytest.raises(DeviceError, match=f"num_blocks below {most}"):
        attention.cache_shape(most + 1)
    with pytest.raises(DeviceError, match="max_batch_tokens"):
        narrow.bind(ops.Activation(kind="relu"))(torch.empty(2**16 + 1, 2**15, device="meta"))
    huge = replace(EXPERTS, experts=256, width=4096, inner=2048)
    assert narrow.bind(huge).provider == "reference"
    assert registry(torch.float16).bind(huge).provider == "triton"
    packed = ops.QuantizedLinear(in_features=2**17, out_features=2**17, quantization=AWQ)
    assert narrow.bind(packed).provider == "triton"
    assert narrow.bind(replace(packed, out_features=2**17 + 1)).provider == "reference"


@pytest.mark.parametrize(
    ("op", "dtype", "reason"),
    [
        (replace(ATTENTION, head_dim=257), torch.float32, "more than 256 in float32"),
        (replace(ATTENTION, head_dim=513), torch.float16, "more than 512 in float16"),
        (ops.Norm(kind="rms", width=32769, eps=1e-6), torch.float16, "wider than 32768"),
        (ATTENTION, torch.bfloat16, "interpreter"),
    ],
)
def test_what_cannot_be_served_falls_back_at_load(op, dtype, reason, caplog):
    assert registry(dtype).bind(op).provider == "reference"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("family", "wide", "quantization"),
    [
        ("llama", True, None),
        ("gpt2", False, None),
        ("mixtral", False, None),
        ("t5", True, None),
        ("plato", True, None),
        ("llama", True, "int4"),
        ("mixtral", False, "int4"),
        ("qwen3_5_moe_text", True, None),
        ("deepseek_v3", True, None),
    ],
)
def test_a_tiny_model_gives_the_references_tokens(
    family, wide, quantization, tmp_path, monkeypatch
):
    class Interpreter(Device):
        name = description = "interpreter"
        contract_version = 1
        torch_device = HOST
        block_size = 4
        recorder = LaunchRecorder(monkeypatch)

        @classmethod
        def probe(cls):
            return Probe(True, cls.description)

        def free_memory(self):
            return 10_000_000

        def kernels(self):
            return kernels(wide_indices=wide)

    monkeypatch.setattr(
        discovery, "survey", lambda: [Finding("interpreter", True, "", Interpreter)]
    )
    layers, prompts = 1 if quantization else 2, wirings.PROMPTS
    if quantization:
        folder = write_tiny(tmp_path, family, num_hidden_layers=layers, tie_word_embeddings=True)
    else:
        folder = wirings.write(tmp_path, family)
    params = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0)

    def generate(**options):
        options |= {"dtype": "float32", "quantization": quantization}
        with Engine(folder, max_model_len=32, max_batch_tokens=8, **options) as engine:
            return [result.outputs[0] for result in engine.generate(prompts, params)]

    for actual, expected in zip(generate(), generate(ops="reference"), strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-4)
    replayed = Interpreter.recorder.replayed
    assert replayed.count("attend") >= 3 * layers
    assert ({"multiply_quantized", "look_up_quantized"} <= set(replayed)) == bool(quantization)
    assert ("multiply_groups" in replayed) == (family == "mixtral")
