"""The whole engine on the emulated card."""

from dataclasses import replace

import pytest

from polyrail import Engine, SamplingParams, ops
from polyrail.devices.kernels import triton
from polyrail.devices.kernels.gpu import kernel
from tests.internals import runner_of
from tests.rows import wirings
from tests.rows.gpu_emulated.emulated import CUDA, Card
from tests.support import random_ids
from tests.tiny import write_tiny

PROMPTS = [random_ids(70), random_ids(5, seed=1)]
PARAMS = [
    SamplingParams(max_tokens=6, ignore_eos=True),
    SamplingParams(max_tokens=6, ignore_eos=True, temperature=1, top_k=40, top_p=0.9, seed=1, n=2),
]


def tokens(engine):
    results = engine.generate(PROMPTS, PARAMS)
    return [output.token_ids for result in results for output in result.outputs]


@pytest.fixture
def engine_on(monkeypatch):
    def engine_on(card, model, **options):
        monkeypatch.setattr("polyrail.core.engine.loading.open_device", lambda *_: card)
        return Engine(model, **options)

    return engine_on


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float16"), ("gpt2", "float32")])
def test_it_generates_the_references_tokens(engine_on, card, tmp_path, family, dtype):
    model = write_tiny(tmp_path, family)
    with engine_on(card, model, dtype=dtype, ops="reference") as engine:
        expected = tokens(engine)
    with engine_on(card, model, dtype=dtype) as engine:
        assert tokens(engine) == expected
        bindings = engine.info.ops
    served = {
        binding.op for binding in bindings if binding.provider.startswith(card.target.toolchain)
    }
    assert served >= {"norm", "activation", "attention", "sample"}


@pytest.mark.parametrize("family", ["t5", "plato"])
def test_it_decodes_with_a_relative_bias_or_a_prefix(engine_on, tmp_path, family):
    model, params = wirings.write(tmp_path, family), replace(PARAMS[0], logprobs=0)
    with engine_on(Card(CUDA), model, ops="reference") as engine:
        expected = engine.generate(wirings.PROMPTS, params)
    with engine_on(Card(CUDA), model) as engine:
        actual = engine.generate(wirings.PROMPTS, params)
        layers = runner_of(engine).model.cached_layers()[0]
    assert {layer.op.provider for layer in layers} == {"cuda+reference"}
    for ours, theirs in zip(actual, expected, strict=True):
        wanted = pytest.approx(theirs.outputs[0].token_logprobs, abs=1e-4)
        assert ours.outputs[0].token_logprobs == wanted


def test_an_int4_model_generates_the_references_tokens(engine_on, card, tmp_path):
    model = write_tiny(tmp_path, tie_word_embeddings=True)
    with engine_on(card, model, dtype="float32", quantization="int4", ops="reference") as engine:
        expected = tokens(engine)
    with engine_on(card, model, dtype="float32", quantization="int4") as engine:
        assert tokens(engine) == expected
        bindings = engine.info.ops
    providers = {binding.provider for binding in bindings if binding.op == "quantized_linear"}
    assert providers == {f"{card.target.toolchain}+reference"}


@pytest.mark.parametrize(
    ("unavailable", "unsupported"), [(None, None), ("no triton", None), (None, "odd heads")]
)
def test_prompts_go_to_triton_or_else_say_why_once(
    engine_on, tiny, monkeypatch, caplog, unavailable, unsupported
):
    calls = []

    class Attention(ops.Attention):
        def unsupported(self):
            return unsupported

        def __call__(self, q, cache, rows):
            calls.append(len(q))
            return super().__call__(q, cache, rows)

    monkeypatch.setattr(triton, "Attention", Attention)
    monkeypatch.setattr(triton, "unavailable", lambda: unavailable)
    kernel._warn_once.cache_clear()
    with engine_on(Card(CUDA), tiny) as engine:
        engine.generate(PROMPTS[0], PARAMS[0])
    reason = unavailable or unsupported
    assert calls == ([] if reason else [70, 70])
    warnings = [message for message in caplog.messages if "over prompts" in message]
    assert [reason in warning for warning in warnings] == ([True] if reason else [])
