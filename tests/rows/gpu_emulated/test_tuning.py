"""The choices between these kernels and Triton's, and among the numbers of splits."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels import packed_layout, triton
from polyrail.devices.kernels.gpu import attention
from polyrail.devices.kernels.gpu.library import Library
from polyrail.devices.kernels.gpu.quantized import MOST_TOKENS_WITHOUT_TRITON
from polyrail.devices.tuning import KIND
from polyrail.ops.cases.attention import paged
from polyrail.ops.cases.quantized import AWQ, random_weight
from polyrail.ops.conformance import Case, check
from tests.rows.gpu_emulated.emulated import CUDA, Card

ATTENTION = ops.Attention(heads=2, kv_heads=1, head_dim=8, scale=0.3, block_size=16)
PRODUCT = ops.QuantizedLinear(in_features=128, out_features=16, quantization=AWQ)
LLAMA_3_8B = {
    "qkv": (4096, 6144),
    "output": (4096, 4096),
    "gate and up": (4096, 28672),
    "down": (14336, 4096),
}


@pytest.fixture
def calls(monkeypatch):
    """Lists each launch's kernel and grid. The reference stands in for Triton's ops."""
    calls, launch = [], Library.launch

    def recorded(self, kernel, grid, *fields):
        calls.append((kernel, grid))
        launch(self, kernel, grid, *fields)

    class Attention(ops.Attention):
        def __call__(self, q, cache, rows):
            calls.append(("triton", None))
            return super().__call__(q, cache, rows)

    class QuantizedLinear(ops.QuantizedLinear):
        def __call__(self, x, weight, bias):
            calls.append(("triton", None))
            compact = packed_layout.as_compact(weight, self.quantization, self.in_features)
            return super().__call__(x, compact, bias)

    monkeypatch.setattr(Library, "launch", recorded)
    monkeypatch.setattr(triton, "unavailable", lambda: None)
    monkeypatch.setattr(triton, "Attention", Attention)
    monkeypatch.setattr(triton, "QuantizedLinear", QuantizedLinear)
    return calls


def decoding(op, sequences=((1, 300), (1, 17), (1, 64))):
    return Case("decode", op, partial(paged, sequences=list(sequences)))


def product(tokens):
    def prepare(op, make):
        weight = random_weight(op.quantization, op.out_features, op.in_features, make)
        x = make.activation(make.normal(tokens, op.in_features))
        return partial(op, x, op.pack_weight(weight), None)

    return Case("product", PRODUCT, prepare)


def last_call(calls, card, case, dtype=torch.float16):
    """Checks the case, and returns the kernel that served it and that kernel's grid."""
    verdict = check(case, card.registry(dtype), card.torch_device)
    assert verdict.passed, verdict
    return calls[-2] if calls[-1][0] == "Merge" else calls[-1]


@pytest.fixture
def tuned_card(calls, tmp_path, monkeypatch):
    """Makes cards that share a store. Each measures a candidate by `cost(kernel, grid)`."""
    Card(CUDA).registry(torch.float16).bind(ops.Sample())  # from the cache that all tests share
    monkeypatch.setenv("POLYRAIL_KERNEL_CACHE", str(tmp_path))

    def tuned_card(cost):
        def measure(call):
            first = len(calls)
            call()
            return cost(*calls[first])

        card = Card(CUDA)
        card.measure = measure
        card.tuner.enabled = True
        return card

    return tuned_card


@pytest.mark.parametrize(
    ("heads", "dtype", "has_bfloat16", "first"),
    [
        (3, torch.float16, True, "Attend<kVector, 4>"),
        (4, torch.float16, True, "triton"),
        (4, torch.float32, True, "Attend<kVector, 4>"),
        (4, torch.float16, False, "Attend<kVector, 4>"),
    ],
)
def test_grouped_heads_decode_on_tensor_cores_by_default(calls, heads, dtype, has_bfloat16, first):
    card = Card(CUDA)
    card.dtypes = card.dtypes if has_bfloat16 else (torch.float16, torch.float32)
    assert last_call(calls, card, decoding(replace(ATTENTION, heads=heads)), dtype)[0] == first


@pytest.mark.parametrize(("heads", "fastest"), [(2, "triton"), (4, "Attend<kVector, 4>")])
def test_decoding_keeps_to_the_kernel_that_was_timed_fastest(calls, tuned_card, heads, fastest):
    op = replace(ATTENTION, heads=heads)
    card = tuned_card(lambda kernel, grid: 1 if kernel == fastest else 2)
    with card.tuner.timing():
        assert last_call(calls, card, decoding(op))[0] == fastest
    (record,) = card.store.all(KIND)
    assert not record["failures"]

    # A later start has other lengths, and a batch that rounds up to the same size.
    assert last_call(calls, tuned_card(None), decoding(op, [(1, 9)] * 4))[0] == fastest
    assert last_call(calls, tuned_card(None), decoding(op, [(1, 9)] * 5))[0] != fastest


@pytest.mark.parametrize("splits", [4, 2, 8])
def test_the_number_of_splits_is_tuned(calls, tuned_card, monkeypatch, splits):
    monkeypatch.setattr(attention, "BUSY_BLOCKS", (4, 2, 8))
    fastest = 1, 3 + splits
    card = tuned_card(lambda kernel, grid: 1 if grid == fastest else 2)
    with card.tuner.timing():
        assert last_call(calls, card, decoding(ATTENTION))[1] == fastest
    (record,) = card.store.all(KIND)
    assert len(record["seconds"]) == 4


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 4), (torch.float32, 8)])
def test_triton_takes_over_a_quantised_product_by_default(calls, card, dtype, most):
    assert last_call(calls, card, product(most), dtype)[0] == "QuantizedProduct<4, 4>"
    assert last_call(calls, card, product(most + 1), dtype)[0] == "triton"
    assert card.registry(dtype).bind(PRODUCT).provider == f"{card.target.toolchain}+triton"


@pytest.mark.parametrize(("own_cost", "to_triton"), [(1, [17]), (3, [1, 2, 3, 8, 16, 17])])
def test_the_hand_over_of_a_quantised_product_is_tuned(calls, tuned_card, own_cost, to_triton):
    card = tuned_card(lambda kernel, grid: 2 if kernel == "triton" else own_cost)
    with card.tuner.timing():
        served = {n: last_call(calls, card, product(n))[0] for n in (1, 2, 3, 8, 16, 17)}
    assert [tokens for tokens, kernel in served.items() if kernel == "triton"] == to_triton


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("projection", LLAMA_3_8B)
def test_llama_3_8bs_projections_fill_a_card(card, monkeypatch, projection, bits):
    """Without Triton, the kernel takes the most row counts that it ever does."""
    grids = []
    monkeypatch.setattr(Library, "launch", lambda _, kernel, grid, *fields: grids.append(grid))
    card.torch_device = torch.device("meta")
    (inputs, outputs), scheme = LLAMA_3_8B[projection], replace(AWQ, bits=bits, group_size=128)
    gate = ops.Activation(kind="silu", gated=True) if projection == "gate and up" else None
    op = card.registry(torch.bfloat16).bind(
        ops.QuantizedLinear(
            in_features=inputs, out_features=outputs, activation=gate, quantization=scheme
        )
    )
    with card.torch_device:
        weight = (
            torch.empty(outputs, inputs * bits // 32, dtype=torch.int32),
            torch.empty(outputs, inputs // 128, dtype=torch.bfloat16),
            torch.empty(outputs, inputs // 128, dtype=torch.uint8),
        )
        for tokens in range(1, MOST_TOKENS_WITHOUT_TRITON + 1):
            op(torch.empty(tokens, inputs, dtype=torch.bfloat16), weight, None)
    assert len(grids) == MOST_TOKENS_WITHOUT_TRITON
    assert min(x * y for x, y in grids) >= 128
