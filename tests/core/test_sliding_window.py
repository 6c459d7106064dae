"""A model with five sliding-window layers in six frees the blocks that leave the window."""

import json
from dataclasses import replace

import pytest

from polyrail import Engine, RequestError, SamplingParams
from polyrail.core.execution.kv_cache import FULL
from polyrail.devices.cpu import kernels
from polyrail.models.families.gemma3 import Gemma3
from polyrail.models.parts import Batch, Decoder
from tests.internals import is_idle, runner_of
from tests.models.oracles import assert_matches, whole
from tests.support import oracle, random_ids
from tests.tiny import write_tiny

LAYERS = ["sliding_attention"] * 5 + ["full_attention"]
GREEDY = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=2, logit_bias={1: 9, 2: 9, 3: 9})
SAMPLED = replace(GREEDY, temperature=1, seed=1, n=3)
STEM = random_ids(70)
PROMPTS = [[*STEM, 1], STEM + random_ids(50, 1), [*STEM[:45], 2], random_ids(9, 2), STEM]
PARAMS = [GREEDY, SAMPLED, replace(GREEDY, num_beams=3, n=2), SAMPLED, GREEDY]
SMALL = {"block_size": 8, "max_model_len": 1024}


def write_gemma(folder, layers):
    sizes = {"num_hidden_layers": len(layers), "max_position_embeddings": 1024}
    return write_tiny(folder, "gemma3_text", layer_types=layers, **sizes)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma"), LAYERS)


@pytest.fixture(scope="module")
def expected(gemma):
    """Each request alone, in a cache in which every layer keeps all its blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("polyrail.core.execution.model_runner.plan_cache_groups", lambda *_: (FULL,))
        with Engine(gemma, prefix_caching=False, **SMALL) as engine:
            return [engine.generate(*one)[0] for one in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_it_holds_over_three_times_the_context_in_the_same_memory(gemma, tmp_path, ops):
    options = SMALL | {"ops": ops}
    # A block's size in bytes depends on the CPU's vectors, so the budget is taken from here.
    with Engine(write_gemma(tmp_path, ["full_attention"] * 6), num_blocks=16, **options) as engine:
        without_windows, budget = engine.max_length, engine.info.kv_cache_bytes
    with Engine(gemma, kv_cache_memory=budget, **options) as engine:
        assert engine.info.kv_cache_bytes <= budget
        assert engine.max_length > 4 * without_windows
        prompt = random_ids(engine.max_length - 6)
        assert_matches(engine, whole(oracle(gemma, attn_implementation="eager")), [prompt], 6)
        with pytest.raises(RequestError, match="KV cache"):
            engine.generate(random_ids(engine.max_length))
        assert is_idle(engine)


@pytest.mark.parametrize("drafter", [None, "speculate", "draft_model"])
@pytest.mark.parametrize("cramped", [False, True])
def test_the_same_bits_with_hits_forks_preemption_and_speculation(
    gemma, expected, drafter, cramped
):
    options = {drafter: "ngram" if drafter == "speculate" else gemma} if drafter else {}
    options |= {"num_blocks": 17, "max_batch_tokens": 29} if cramped else {}
    with Engine(gemma, max_batch_size=7, **SMALL, **options) as engine:
        for _ in range(2):
            assert engine.generate(PROMPTS, PARAMS) == expected
        stats = engine.stats()
        assert is_idle(engine)
    assert stats.prefix_hit_tokens > 0
    assert (stats.preemptions > 0) == cramped
    assert (stats.accepted_tokens > 0) == bool(drafter)


def test_layer_counts_that_do_not_divide(tmp_path):
    folder = write_gemma(tmp_path, [*LAYERS, "full_attention", *LAYERS[:2]])
    with Engine(folder, num_blocks=12, **SMALL) as engine:
        prompt = random_ids(2 * 12 * 8)
        assert_matches(engine, whole(oracle(folder, attn_implementation="eager")), [prompt], 6)


def test_layers_on_different_kernels_share_no_tensor(gemma, monkeypatch):
    monkeypatch.setattr(kernels.Attention, "unsupported", lambda op: "no" if op.window else None)
    with Engine(gemma, num_blocks=12, **SMALL) as engine:
        assert engine.max_length == 12 * 8
        assert_matches(engine, whole(oracle(gemma, attn_implementation="eager")), [STEM], 6)


def test_a_plugins_forward_may_use_one_block_table_for_every_layer(gemma, expected, monkeypatch):
    def forward(model, given):
        fields = given.ids, given.positions, given.rows, given.caches, given.marks
        return Decoder.forward(model, Batch(*fields))

    monkeypatch.setattr(Gemma3, "forward", forward)
    with Engine(gemma, **SMALL) as engine:
        assert engine.generate(PROMPTS, PARAMS) == expected


def test_a_window_as_long_as_the_context_needs_no_group(gemma):
    with Engine(gemma, max_model_len=20) as engine:
        assert runner_of(engine).cache.groups == (FULL,)


def test_the_keys_that_transformers_5_0_saves_beside_the_rope_sections_change_nothing(tmp_path):
    def generate():
        with Engine(tmp_path, **SMALL) as engine:
            return engine.generate(STEM, replace(GREEDY, max_tokens=2))

    config = json.loads((path := write_gemma(tmp_path, LAYERS[-2:]) / "config.json").read_text())
    clean = generate()
    config["rope_parameters"] |= {"rope_theta": None, "rope_type": "default"}
    path.write_text(json.dumps(config))
    assert generate() == clean
