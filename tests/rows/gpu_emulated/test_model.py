"""The whole engine on the emulated card."""

import pytest

from polyrail import Engine, SamplingParams, ops
from polyrail.devices import triton
from polyrail.devices.gpu import wrappers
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
        monkeypatch.setattr("polyrail.core.loop.open_device", lambda *_: card)
        return Engine(model, **options)

    return engine_on


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float16"), ("gpt2", "float32")])
def test_it_generates_the_references_tokens(engine_on, card, tmp_path, family, dtype):
    model = write_tiny(tmp_path, family)
    with engine_on(card, model, dtype=dtype, ops="reference") as engine:
        expected = tokens(engine)
    with engine_on(card, model, dtype=dtype) as engine:
        assert tokens(engine) == expected
        bindings = engine._loop.runner.registry.bindings
    served = {
        binding.op for binding in bindings if binding.provider.startswith(card.target.toolchain)
    }
    assert served >= {"norm", "activation", "attention", "sample"}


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
    wrappers._warn_once.cache_clear()
    with engine_on(Card(CUDA), tiny) as engine:
        engine.generate(PROMPTS[0], PARAMS[0])
    reason = unavailable or unsupported
    assert calls == ([] if reason else [70, 70])
    warnings = [message for message in caplog.messages if "over prompts" in message]
    assert [reason in warning for warning in warnings] == ([True] if reason else [])
