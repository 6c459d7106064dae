"""Compiles the ops' own launches for cards that are not here. Nothing is run."""

import re
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from polyrail import ops
from polyrail.devices.kernels.triton import backend, kernels
from polyrail.devices.tuning import Tuner
from polyrail.ops.cases import all_cases
from polyrail.ops.cases.quantized import AWQ, INT4, INT8
from polyrail.ops.conformance import Inputs
from tests.rows.triton.doubles import DTYPES, EveryCandidate, device_with

# Each target, and the shared memory that one program may take there.
TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_75": (GPUTarget("cuda", 75, 32), 64 * 1024),
}

LLAMA = ops.Attention(
    heads=32,
    kv_heads=8,
    head_dim=128,
    scale=0.1,
    block_size=16,
    rope=ops.Rope(head_dim=128, rotary_dim=128),
)
UNUSUAL = ops.Attention(
    heads=3,
    kv_heads=1,
    head_dim=21,
    scale=0.1,
    block_size=5,
    causal=False,
    window=23,
    soft_cap=30.0,
    alibi_slopes=(0.5, 0.25, 0.125),
    relative_reach=128,
    prefixed=True,
    rope=ops.Rope(head_dim=21, rotary_dim=8, interleaved=True),
)
EXPERTS = ops.Experts(
    experts=60,
    chosen=4,
    width=256,
    inner=192,
    renormalised=True,
    activation=ops.Activation(kind="silu", gated=True),
)
QUANTIZED = ops.QuantizedLinear(
    in_features=4096, out_features=512, activation=EXPERTS.activation, quantization=AWQ
)
PROMPTS, DECODING = [(3, 9), (1, 5)], [(1, 9), (1, 5)]
FEW_TOKENS, MANY_TOKENS = 3, 999
CASES = {case.name: case for case in all_cases()}


class Compiler:
    """Stands in for a card's driver, and turns each launch into a compilation."""

    def __init__(self, target, monkeypatch):
        self.built, self.target = {}, target
        dtypes = DTYPES[1:] if target == "sm_75" else DTYPES
        self._device = device_with(Tuner(None, None, None), dtypes)
        self._target, self._shared_memory = TARGETS[target]
        if self._target.backend == "cuda":
            self._device.compute_capability = self._target.arch

        def run(program, *arguments, run=JITFunction.run, **keywords):
            kernel = run(program, *arguments, **keywords | {"warmup": True})
            self.built[kernel.hash] = kernel

        card = SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self._target,
        )
        monkeypatch.setattr(type(driver), "active", property(lambda _: card), raising=False)
        monkeypatch.setattr(JITFunction, "run", run)
        monkeypatch.setattr("polyrail.devices.kernels.triton.kernel.unavailable", lambda _: None)

    def bind(self, op, dtype, wide=True):
        bound = ops.OpRegistry(kernels(wide_indices=wide), dtype, dtype, self._device).bind(op)
        assert bound.provider == "triton"
        return bound

    def try_every_candidate(self):
        self._device.tuner = EveryCandidate()

    def checked(self, must_fit=True):
        """The names of the programs built, once it is sure that the card could load them."""
        for kernel in self.built.values():
            assert kernel.asm["cubin" if self._target.backend == "cuda" else "hsaco"]
            assert kernel.metadata.shared <= self._shared_memory or not must_fit
        return {kernel.name for kernel in self.built.values()}


@pytest.fixture(params=["sm_90", "gfx942", "sm_86"])
def compiler(request, monkeypatch):
    return Compiler(request.param, monkeypatch)


def step(op, sequences, table_width=64):
    starts = [0, *accumulate(queries for queries, _ in sequences)]
    lengths, tokens = [keys for _, keys in sequences], starts[-1]
    widths = [heads * op.head_dim for heads in (op.heads, op.kv_heads, op.kv_heads)]
    q, k, v = torch.empty(tokens, sum(widths), dtype=op.dtype).split(widths, dim=1)
    rows = ops.AttentionMetadata(
        torch.tensor(starts).int(), torch.tensor(lengths).int(), starts, lengths
    )
    rows.prefixes = torch.zeros(len(lengths)).int()
    rows.relative_bias = torch.empty(2 * (op.relative_reach or 0) + 1, op.heads, dtype=op.dtype)
    if op.block_size is None:
        return op.uncached(q, k, v, rows)
    rows.block_tables = torch.zeros(len(lengths), table_width).int()
    rows.slots = torch.zeros(tokens).int()
    angles = op.rope and torch.empty(tokens, op.rope.rotary_dim)
    return op.step(q, k, v, angles, torch.empty(op.cache_shape(16), dtype=op.cache_dtype), rows)


def mixture(op, tokens):
    empty = partial(torch.empty, dtype=op.dtype)
    up, down = empty(op.experts * 2 * op.inner, op.width), empty(op.experts * op.width, op.inner)
    return op(empty(tokens, op.width), empty(tokens, op.experts), up, down)


def packed(pack, of, rows, inputs):
    codes, zeros = (torch.zeros(rows, n, dtype=torch.uint8) for n in (inputs, of.groups(inputs)))
    order = torch.arange(inputs).int() if of.reordered else None
    return pack(
        ops.QuantizedWeight(codes, zeros.to(of.scale_dtype), None if of.symmetric else zeros, order)
    )


def quantized_calls(op, *batches):
    weight = packed(op.pack_weight, op.quantization, op.out_features, op.in_features)
    bias = torch.empty(op.out_features, dtype=op.dtype)
    for tokens in batches:
        op(torch.empty(tokens, op.in_features, dtype=op.dtype), weight, bias)
        op.lookup(torch.zeros(tokens).int(), weight)


def sample(op, rows, vocabulary=151936):
    op(torch.empty(rows, vocabulary, dtype=op.dtype), torch.empty(rows, 5))


def call_cases(compiler, names, dtype, wide=True):
    """Makes the launches of these conformance cases."""
    for case in (CASES[name] for name in names.split()):
        op = compiler.bind(case.op, dtype, wide)
        case.prepare(op, Inputs(op, ops.OpRegistry((), dtype, dtype), torch.device("cpu")))()


def layer(compiler, attention, dtype, wide=True):
    """Every launch of a layer and of sampling, in a step with prompts and in one without."""
    for sequences in (PROMPTS, DECODING):
        step(compiler.bind(attention, dtype, wide), sequences)
    step(compiler.bind(replace(attention, int8_cache=True), dtype, wide), DECODING)
    x = torch.empty(2, 4096, dtype=dtype)
    compiler.bind(ops.Norm(kind="rms", width=4096, eps=1e-6), dtype, wide)(x, x, x[0], None)
    compiler.bind(ops.Activation(kind="silu", gated=True), dtype, wide)(x)
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        mixture(compiler.bind(EXPERTS, dtype, wide), tokens)
    quantized_calls(compiler.bind(QUANTIZED, dtype, wide), FEW_TOKENS, MANY_TOKENS)
    sample(compiler.bind(ops.Sample(), dtype, wide), 2)
    names = "causal_conv-steps gated_delta_rule-steps grouped_norm-gate-after gate-sigmoid "
    names += "segmented_lora-one-token "
    call_cases(compiler, f"{names} concat-odd latent_projection-one-token", dtype, wide)


@pytest.mark.parametrize("dtype", DTYPES, ids=ops.dtype_name)
def test_every_program_compiles(compiler, dtype):
    layer(compiler, LLAMA, dtype)
    assert compiler.checked() == set(backend.programs().__all__)
    for kernel in compiler.built.values():
        # TF32, which AMD calls XF32, would keep only 10 bits of a float32.
        assert not re.search(r"\.tf32|_xf32", kernel.asm.get("ptx") or kernel.asm["amdgcn"])
        # Their order would change a result from run to run.
        assert "tt.atomic" not in kernel.asm["ttir"]


def test_the_variants_compile(compiler):
    dtype = torch.bfloat16
    step(compiler.bind(UNUSUAL, dtype), DECODING)
    step(compiler.bind(replace(UNUSUAL, block_size=None), dtype), PROMPTS)
    step(compiler.bind(replace(UNUSUAL, int8_cache=True), dtype), PROMPTS)
    x = torch.empty(2, 77, dtype=dtype)
    compiler.bind(ops.Norm(kind="layer", width=77, eps=1e-6), dtype)(x, None, x[0], x[0])
    compiler.bind(ops.Rope(head_dim=77, rotary_dim=32), dtype)(x, x, torch.empty(2, 32))
    for kind in ("gelu", "gelu_tanh", "relu"):
        compiler.bind(ops.Activation(kind=kind), dtype)(x)
    odd = replace(EXPERTS, experts=3, chosen=1, width=77, inner=45, renormalised=False)
    mixture(compiler.bind(odd, dtype), FEW_TOKENS)
    scheme = replace(INT8, group_size=77, reordered=True, scale_dtype=torch.float32)
    odd = ops.QuantizedLinear(in_features=77, out_features=45, quantization=scheme)
    quantized_calls(compiler.bind(odd, dtype), FEW_TOKENS)
    quantized_calls(compiler.bind(replace(odd, in_features=777, quantization=INT8), dtype), 1)
    sample(compiler.bind(ops.Sample(), dtype), 1, vocabulary=77)
    names = "causal_conv-whole selective_scan-odd selective_scan-whole grouped_norm-weightless "
    names += "gate-one-column concat-odd latent_projection-odd segmented_lora-odd "
    names += "experts-biased experts-ungated attention-sinks attention-latent attention-int8-latent"
    call_cases(compiler, names, dtype)
    router, vector = compiler.bind(CASES["router-sigmoid-groups"].op, dtype), torch.empty(60)
    router.choose(torch.empty(2, 60), vector, vector)
    backend.programs().raise_flag[(1,)](torch.zeros(1).int())
    assert compiler.checked() == {*backend.programs().__all__, "raise_flag"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=ops.dtype_name)
@pytest.mark.parametrize(("head_bytes", "int8"), [(512, False), (1024, False), (1024, True)])
def test_the_largest_heads_fit(compiler, dtype, head_bytes, int8):
    op = replace(LLAMA, head_dim=head_bytes // dtype.itemsize, rope=None, int8_cache=int8)
    for sequences in (PROMPTS, DECODING):
        step(compiler.bind(op, dtype), sequences)
    assert "attend" in compiler.checked()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=ops.dtype_name)
@pytest.mark.parametrize(
    "scheme", [INT4, replace(AWQ, bits=8, scale_dtype=torch.bfloat16)], ids=["int4", "int8"]
)
def test_each_quantised_tile_fits(compiler, dtype, scheme):
    """The defaults must fit every card, and all candidates the one that they are meant for."""
    if compiler.target == "sm_90":
        compiler.try_every_candidate()
    linear = replace(QUANTIZED, activation=None, quantization=scheme)
    quantized_calls(compiler.bind(linear, dtype), FEW_TOKENS, 32, 64, 128, MANY_TOKENS)
    facts = vars(EXPERTS) | {"up_quantization": scheme, "down_quantization": scheme}
    op = compiler.bind(ops.QuantizedExperts(**facts), dtype)
    up = packed(partial(op.pack_weight, "up"), scheme, op.experts * 2 * op.inner, op.width)
    down = packed(partial(op.pack_weight, "down"), scheme, op.experts * op.width, op.inner)
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        op(*(torch.empty(tokens, n, dtype=dtype) for n in (op.width, op.experts)), up, down)
    assert compiler.checked() >= {"multiply_quantized", "multiply_groups"}


def test_each_prompt_tile_compiles(compiler):
    """Only the first must fit every card: the tuner rules out a candidate that does not load."""
    compiler.try_every_candidate()
    step(compiler.bind(LLAMA, torch.bfloat16), PROMPTS)
    compiler.checked(must_fit=compiler.target == "sm_90")
    assert sum(kernel.name == "attend" for kernel in compiler.built.values()) == 5


def test_decoding_and_prompts_use_tensor_cores(monkeypatch):
    compiler = Compiler("sm_90", monkeypatch)
    step(compiler.bind(LLAMA, torch.bfloat16), PROMPTS)
    both = [kernel for kernel in compiler.built.values() if kernel.name == "attend"]
    assert ["mma" in kernel.asm["ptx"] for kernel in both] == [True, True]


@pytest.mark.parametrize("scheme", [INT4, AWQ, INT8], ids=["int4", "int4-zeros", "int8"])
@pytest.mark.parametrize("tokens", [FEW_TOKENS, MANY_TOKENS])
def test_dequantised_weights_reach_hoppers_tensor_cores_in_registers(monkeypatch, scheme, tokens):
    compiler = Compiler("sm_90", monkeypatch)
    linear = replace(QUANTIZED, quantization=scheme)
    quantized_calls(compiler.bind(linear, torch.bfloat16), tokens)
    (kernel,) = (one for one in compiler.built.values() if one.name == "multiply_quantized")
    assert "wgmma" in kernel.asm["ptx"]
    # The words themselves are loaded in a layout that is derived from the matmul's.
    assert re.search(r"local_load .*-> tensor<\w+xi32, #linear", kernel.asm["ttgir"])


def test_every_program_compiles_for_a_card_without_bfloat16(monkeypatch):
    compiler = Compiler("sm_75", monkeypatch)
    layer(compiler, LLAMA, torch.float16)
    assert compiler.checked() == set(backend.programs().__all__)


def test_narrow_indices_leave_no_64_bit_integer(monkeypatch):
    compiler = Compiler("sm_90", monkeypatch)
    layer(compiler, LLAMA, torch.bfloat16, wide=False)
    assert compiler.checked() == set(backend.programs().__all__)
    for kernel in compiler.built.values():
        assert not re.search(r"i64\b", kernel.asm["ttir"]), kernel.name


def test_no_length_or_batch_size_compiles_anything_new(monkeypatch):
    compiler = Compiler("sm_90", monkeypatch)
    op, experts, linear, sampler = (
        compiler.bind(one, torch.bfloat16) for one in (LLAMA, EXPERTS, QUANTIZED, ops.Sample())
    )
    quantized_calls(linear, *(2**power for power in range(4, 11)))  # as a warm-up does
    sample(sampler, 2)
    for sequences, tokens in (PROMPTS, MANY_TOKENS), (DECODING, FEW_TOKENS):
        step(op, sequences)
        mixture(experts, tokens)
    before = set(compiler.built)
    quantized_calls(linear, 1, 2, 16, 17, 32, 33, 65, 129, 257, 513, 999)
    for batch in (1, 2, 16, 17, 64):
        sample(sampler, batch)
        for queries, keys, table_width in ((1, 1, 1), (1, 4096, 256), (16, 16, 1), (17, 99, 7)):
            step(op, [(queries, keys)] * batch, table_width)
            mixture(experts, queries * batch)
    assert set(compiler.built) == before
