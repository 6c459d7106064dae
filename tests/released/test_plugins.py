"""Devices and families that were written for the release still load, and are still right."""

from importlib import import_module
from pathlib import Path

import pytest

from polyrail import Engine, SamplingParams
from tests.models.oracles import assert_matches, whole
from tests.released.support import RELEASE, installed
from tests.support import edit_json, oracle, random_ids
from tests.tiny import write_tiny

EXAMPLES, PLUGINS = RELEASE / "examples", Path(__file__).parent / "plugins"
PROMPTS = [random_ids(length, length) for length in (1, 37, 70)]
OWN_FORWARD = {
    "from_scratch": ("gpt2", {}),
    "from_llama": ("granite", {"embedding_multiplier": 3, "attention_multiplier": 0.25}),
}


def assert_generates_as_the_cpu(engine, model):
    """Forks and beams copy blocks, and a repeated prompt is read from the prefix cache."""
    prompts = [PROMPTS[1], PROMPTS[1], PROMPTS[2], [7, 8, 9] * 5]
    params = [
        SamplingParams(max_tokens=8, n=2, temperature=1, seed=0),
        SamplingParams(max_tokens=8, num_beams=3),
        SamplingParams(max_tokens=8, repetition_penalty=1.5, presence_penalty=0.5),
        SamplingParams(max_tokens=8, logit_bias={7: 3, 8: 3, 9: 3}),
    ]

    def tokens(engine):
        results = engine.generate(prompts, params)
        return [output.token_ids for result in results for output in result.outputs]

    with Engine(model, device="cpu") as cpu:
        assert tokens(engine) == tokens(cpu)


def test_the_example_device(tiny, tmp_path, caplog):
    with installed(EXAMPLES / "plugin", tmp_path), Engine(tiny, device="acme") as engine:
        assert_matches(engine, whole(oracle(tiny)), PROMPTS, 8)
        assert_generates_as_the_cpu(engine, tiny)
    assert "linear falls back" in caplog.text
    assert "attention falls back" not in caplog.text
    assert "norm falls back" not in caplog.text


@pytest.mark.parametrize(("granularity", "speculate"), [(1, None), (4, None), (1, "ngram")])
def test_a_device_with_a_recorder_of_its_own(tiny, tmp_path, granularity, speculate):
    with installed(PLUGINS / "device", tmp_path):
        recorder = import_module("own_recorder").Recorder
        recorder.granularity = granularity
        with Engine(tiny, device="queued", speculate=speculate) as engine:
            assert_matches(engine, whole(oracle(tiny)), PROMPTS, 8)
            assert_generates_as_the_cpu(engine, tiny)
            # A failed capture would leave the steps right, but without graphs from then on.
            recorder.replays = 0
            engine.generate(PROMPTS, SamplingParams(max_tokens=8, ignore_eos=True))
            assert recorder.replays > 0


def test_the_example_family(tmp_path):
    multipliers = {"embedding_multiplier": 3, "attention_multiplier": 0.1}
    multipliers |= {"residual_multiplier": 0.4, "logits_scaling": 0.7}
    model = write_tiny(tmp_path / "model", "granite", **multipliers)
    with installed(EXAMPLES / "family", tmp_path), Engine(model) as engine:
        assert_matches(engine, whole(oracle(model)), PROMPTS, 8)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("from_scratch", {}),
        ("from_scratch", {"pp": 2}),
        ("from_scratch", {"tp": 2}),
        ("from_llama", {}),
        ("from_llama", {"pp": 2}),
    ],
    ids=str,
)
def test_a_family_that_writes_its_own_forward(tmp_path, family, ranks):
    original, config = OWN_FORWARD[family]
    model = write_tiny(tmp_path / "model", original, tokenizer=False, **config)
    expected = whole(oracle(model))
    edit_json(model / "config.json", model_type=family)
    with installed(PLUGINS / "families", tmp_path), Engine(model, device="cpu", **ranks) as engine:
        assert_matches(engine, expected, PROMPTS, 8)
