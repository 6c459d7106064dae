"""Whatever the tuner chooses, the result is right."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

from polyrail import ops
from polyrail.devices.kernels.triton import kernels
from polyrail.devices.store import CACHE_VARIABLE, DeviceStore
from polyrail.devices.tuning import KIND, Tuner
from polyrail.ops.cases.attention import paged
from polyrail.ops.cases.quantized import AWQ, INT8, SILU, random_weight
from polyrail.ops.conformance import Case, check
from tests.rows.triton.doubles import device_with

HOST = torch.device("cpu")
ATTENTION = ops.Attention(heads=2, kv_heads=1, head_dim=16, scale=0.3, block_size=16)
LINEAR = ops.QuantizedLinear(in_features=800, out_features=40, activation=SILU, quantization=AWQ)


def product(op, make, tokens):
    weight = random_weight(op.quantization, op.out_features, op.in_features, make)
    bias = make.parameter("bias", make.normal(op.out_features))
    x = make.activation(make.normal(tokens, op.in_features))
    return partial(op, x, op.pack_weight(weight), bias)


def cases():
    plain = replace(LINEAR, activation=None, quantization=INT8)
    for tokens in (9, 17, 33, 65, 257):
        yield Case(f"gated-{tokens}", LINEAR, partial(product, tokens=tokens))
        yield Case(f"plain-{tokens}", plain, partial(product, tokens=tokens))
    yield Case("prompts", ATTENTION, partial(paged, sequences=[(70, 330), (1, 140), (9, 9)]))
    yield Case("window", replace(ATTENTION, window=400), partial(paged, sequences=[(70, 600)]))


class Nth:
    def __init__(self, position):
        self.position = position

    def choose(self, subject, candidates, run):
        self.is_last = self.position == len(candidates) - 1
        return list(candidates.values())[self.position]


def registry(tuner):
    return ops.OpRegistry(kernels(), torch.float16, torch.float16, device_with(tuner))


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case.name)
def test_every_candidate_matches_the_reference(case):
    for tuner in map(Nth, count()):
        verdict = check(case, registry(tuner), HOST)
        assert verdict.passed, (tuner.position, verdict)
        if tuner.is_last:
            break


def test_the_real_tuner_times_every_candidate_once_for_all_lengths(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    store, seconds = DeviceStore({}), count(100, -10)  # each is faster than the one before
    tuner = Tuner(lambda: store, lambda call: next(seconds), lambda: None)
    tuner.enabled = True
    attention = replace(ATTENTION, heads=4, kv_heads=4)
    with tuner.timing():
        for case in (
            Case("", LINEAR, partial(product, tokens=17)),
            Case("", LINEAR, partial(product, tokens=32)),
            Case("", attention, partial(paged, sequences=[(1, 9)])),
            Case("", attention, partial(paged, sequences=[(1, 140)])),
            Case("", ATTENTION, partial(paged, sequences=[(20, 20), (1, 9)])),
            Case("", ATTENTION, partial(paged, sequences=[(30, 99)])),
        ):
            assert check(case, registry(tuner), HOST).passed
    records = store.all(KIND)
    assert sorted(len(record["seconds"]) for record in records) == [2, 3, 4]
    for record in records:
        assert not record["failures"]
        assert record["chosen"] == list(record["seconds"])[-1]
