import random
from dataclasses import replace
from unittest import mock

import pytest

from polyrail import Engine, OptionError, SamplingParams
from polyrail.core.sampling.speculation.ngram import LookupIndex
from polyrail.devices.cpu import kernels
from polyrail.models.families.llama import Llama
from tests.internals import runner_of
from tests.searching import write_encoder_decoder
from tests.support import random_ids, scripted
from tests.tiny import write_tiny

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
WRITERS = {
    "decoder": lambda folder, other: write_tiny(folder, "gpt2" if other else "llama"),
    "encoder-decoder": lambda folder, other: write_encoder_decoder(
        folder, "t5" if other else "bart", vocab_size=320
    ),
    "dynamic-rope": lambda folder, other: write_tiny(
        folder, seed=other, max_position_embeddings=16 + 8 * other, rope_parameters=DYNAMIC_ROPE
    ),
}
SIZES = {"max_model_len": 64, "block_size": 5}
LETTERS = b"abcd"
FEW_TOKENS = dict.fromkeys(LETTERS, 30.0)  # so that outputs repeat themselves
SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.2, "top_k": 3, "top_p": 0.9},
    {"temperature": 1, "n": 3},
    {"logprobs": 2},
    {"logprobs": 0},
    {"repetition_penalty": 1.01},
    {"presence_penalty": 0.5, "frequency_penalty": 0.1},
    {"no_repeat_ngram_size": 4},
    {"min_tokens": 9, "stop_token_ids": [LETTERS[0]]},
    {"forced_prefix": list(b"abab"), "forced_eos_token_id": 7},
]
TEXT_SETTINGS = [{"stop": ["aba", "cc"], "min_tokens": 6}, {"prompt_logprobs": True}]
LONG = SamplingParams(max_tokens=64, ignore_eos=True, logprobs=1)
PROMPT = random_ids(20)


def mix(has_text):
    rng, opening = random.Random(0), random_ids(12)
    prompts, params = [], []
    for seed in range(24):
        settings = {"max_tokens": rng.randint(12, 60), "seed": seed, "logit_bias": FEW_TOKENS}
        for some in rng.sample(SETTINGS + TEXT_SETTINGS * has_text, 3):
            settings |= some
        if seed % 8 == 7:
            settings = {"num_beams": 2, "max_tokens": 12, "logit_bias": FEW_TOKENS}
        prompts.append(opening + rng.choices(LETTERS, k=rng.choice([0, 0, 5, 14])))
        params.append(SamplingParams(**settings))
    return prompts, params


@pytest.fixture(scope="module", params=WRITERS)
def case(request, tmp_path_factory):
    target, other = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("other")
    WRITERS[request.param](target, 0), WRITERS[request.param](other, 1)
    with Engine(target, prefix_caching=False, **SIZES) as engine:
        work = mix(engine.tokenizer is not None)
        return target, other, work, engine.generate(*work)


def generate_counting_steps(engine, *arguments):
    steps = list(engine.run([request := engine.prepare(*arguments)]))
    return [request.result()], len(steps)


@pytest.mark.parametrize("drafter", ["ngram", "itself", "unrelated"])
@pytest.mark.parametrize("tight", [False, True])
def test_the_output_is_that_of_plain_decoding(case, drafter, tight):
    target, other, work, expected = case
    options = {"speculate": "ngram"} if drafter == "ngram" else {"draft_model": target}
    if drafter == "unrelated":
        options["draft_model"] = other
    if tight:
        options |= {"num_blocks": 26, "max_batch_tokens": 13}
    with Engine(target, max_batch_size=4, **SIZES, **options) as engine:
        assert engine.generate(*work) == expected
        stats = engine.stats()
    assert stats.free_blocks == stats.total_blocks
    assert stats.accepted_tokens > 10
    if tight:
        assert stats.preemptions > 0
        assert stats.prefix_hit_tokens > 0
    if drafter == "itself":  # so its own cache was right, through every hit and preemption
        assert stats.accepted_tokens > 0.99 * stats.drafted_tokens
    else:
        assert stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("params", [LONG, replace(LONG, temperature=1, seed=3)])
def test_right_drafts_save_steps_which_are_replayed(tiny, params):
    with Engine(tiny) as engine:
        [expected] = engine.generate(PROMPT, params)
    with Engine(tiny, draft_model=tiny, prefix_caching=False) as engine:
        for _ in range(2):
            [result], steps = generate_counting_steps(engine, PROMPT, params)
        assert result == expected
        assert steps == 10  # of 1, 3, 6, then 8 tokens
        assert engine.stats().accepted_tokens == engine.stats().drafted_tokens == 2 * (64 - 10)
        with mock.patch.object(Llama, "forward", autospec=True, side_effect=Llama.forward) as run:
            engine.generate(PROMPT, params)
        assert run.call_count == 2  # each model reads the prompt


def test_an_op_between_segments_sees_how_the_rows_divide_in_each_replay(tiny, monkeypatch):
    monkeypatch.setattr(kernels.Attention, "unsupported", lambda self: "not today")
    params = [replace(LONG, max_tokens=n) for n in (5, 9)]
    with Engine(tiny, draft_model=tiny, threads=1) as engine:
        runs = [engine.generate([PROMPT] * 2, params[::order])[::order] for order in (1, 1, -1)]
        assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 0
    first, _, swapped = ([result.outputs[0].token_ids for result in run] for run in runs)
    assert swapped == first


def test_a_prefix_that_only_the_target_has_read_is_read_by_the_draft_model(tiny):
    with Engine(tiny, draft_model=tiny) as engine:
        engine.generate(prompt := random_ids(70), SamplingParams(num_beams=2, max_tokens=3))
        assert engine.stats().drafted_tokens == 0
        engine.generate(prompt, LONG)
        stats = engine.stats()
    assert stats.prefix_hit_tokens == 64
    assert stats.accepted_tokens == stats.drafted_tokens > 0


def test_a_stop_inside_a_draft_ends_the_stream_there(tiny):
    text = b"one two three four five six seven"
    with Engine(tiny, speculate="ngram") as engine, scripted(text * 2):
        deltas = list(engine.stream(list(text), SamplingParams(stop="five", max_tokens=40)))
    assert "".join(delta.text for delta in deltas) == "one two three four "
    assert bytes(token for delta in deltas for token in delta.token_ids) == text[:23]
    assert len(deltas) < 10


def test_wrong_drafts_come_ever_more_rarely(tiny, tmp_path):
    with Engine(tiny, draft_model=write_tiny(tmp_path, seed=1)) as engine:
        engine.generate(PROMPT, replace(LONG, max_tokens=200))
        assert 5 < engine.stats().drafted_tokens < 20


def test_a_large_batch_gets_no_drafts(tiny):
    with Engine(tiny, draft_model=tiny) as engine:
        engine.generate([PROMPT] * runner_of(engine).device.cheap_rows, LONG)
        assert engine.stats().drafted_tokens == 0


def test_drafts_take_only_free_blocks(tiny):
    prompts, params = [random_ids(8, 1), random_ids(8, 2)], replace(LONG, max_tokens=5)
    with Engine(tiny, draft_model=tiny, block_size=1, num_blocks=24) as engine:
        engine.generate(prompts, params)
        assert engine.stats().accepted_tokens > 0
        assert engine.stats().preemptions == 0


def test_a_draft_model_stops_at_the_end_of_its_own_context(tiny, tmp_path, engine):
    with Engine(tiny, draft_model=write_tiny(tmp_path, "gpt2", n_positions=32)) as drafting:
        assert drafting.generate(PROMPT, LONG) == engine.generate(PROMPT, LONG)
        assert drafting.stats().drafted_tokens > 0


def test_both_caches_are_in_the_budget(tiny):
    with Engine(tiny, draft_model=tiny, kv_cache_memory=2**20) as engine:
        taken, target = engine.info.kv_cache_bytes, runner_of(engine).cache.tensors.values()
    assert sum(cache.nbytes for cache in target) == taken / 2
    assert 0.95 * 2**20 < taken <= 2**20


def test_lookup_takes_the_longest_match_and_then_the_latest():
    index = LookupIndex(source=list(b"abcX bcY "))
    assert index.find(list(b"a")) is None
    assert index.text[index.find(list(b"abc"))] == ord("X")
    assert index.text[index.find(list(b"abcZ-bc"))] == ord("Z")


def test_refusals(tiny, tmp_path):
    write_encoder_decoder(tmp_path / "bart", "bart", vocab_size=320)
    vocabulary = write_tiny(tmp_path / "respelt") / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text("utf-8").replace('"a":', '"aa":'), "utf-8")
    for options, message in [
        ({"speculate": "ngrams"}, "Unknown speculate"),
        ({"draft_model": 3}, "hub name or a folder"),
        ({"speculate": "ngram", "draft_model": tiny}, "not both"),
        ({"draft_model": write_tiny(tmp_path / "wide", vocab_size=330)}, "330 tokens, not 320"),
        ({"draft_model": tmp_path / "respelt"}, "other tokens"),
        ({"draft_model": tmp_path / "bart"}, "only one of them is an encoder-decoder"),
    ]:
        with pytest.raises(OptionError, match=message):
            Engine(tiny, **options)
