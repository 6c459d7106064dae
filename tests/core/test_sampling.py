"""Each sampling field, against transformers' own logits processors."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy import stats
from transformers import generation

from polyrail import Engine, SamplingParams
from tests.support import edit_json, log_probs, oracle, random_ids, run_python
from tests.tiny import EOS, write_tiny

PROMPT = random_ids(12)
FORCED = SamplingParams(max_tokens=60, ignore_eos=True)


def tokens(engine, params, prompt=PROMPT):
    return engine.generate(prompt, params)[0].outputs[0].token_ids


def assert_drawn_from(drawn, probabilities):
    counts = torch.bincount(torch.tensor(drawn), minlength=len(probabilities)).double()
    expected = probabilities.double() / probabilities.double().sum() * len(drawn)
    assert counts[expected == 0].sum() == 0
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    bins = [(counts[common], expected[common])]
    if rare.any():
        bins.append((counts[rare].sum()[None], expected[rare].sum()[None]))
    assert common.sum() > 2
    assert stats.chisquare(*map(torch.cat, zip(*bins, strict=True))).pvalue > 1e-3


@pytest.mark.parametrize("ops", ["auto", "reference"])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"temperature": 0.6},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 50, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution(tiny, ops, fields):
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    scores = log_probs(oracle(tiny), PROMPT)[-1:]
    for name, value in fields.items():
        scores = warpers[name](value)(None, scores)
    with Engine(tiny, ops=ops) as engine:
        (result,) = engine.generate(PROMPT, SamplingParams(max_tokens=1, n=4000, seed=1, **fields))
    assert_drawn_from([output.token_ids[0] for output in result.outputs], scores[0].softmax(-1))


def test_draws_are_independent_over_positions_and_seeds(engine):
    even = replace(FORCED, temperature=1e6, max_tokens=400)
    runs = [tokens(engine, replace(even, seed=seed)) for seed in range(10)]
    assert_drawn_from([token for run in runs for token in run], torch.ones(320))


def test_fields_act_as_in_transformers_each_within_one_batch(engine, tiny):
    favourite = tokens(engine, FORCED)[0]
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1.7},) * 2,
        ({"no_repeat_ngram_size": 1},) * 2,
        ({"no_repeat_ngram_size": 2},) * 2,
        (
            {"logit_bias": {favourite: -9.0, 3: 3.0}, "repetition_penalty": 1.1},
            {"sequence_bias": [[[favourite], -9.0], [[3], 3.0]], "repetition_penalty": 1.1},
        ),
        (
            {"logit_bias": {EOS: 50.0}, "min_tokens": 9},
            {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 9},
        ),
    ]
    params = [SamplingParams(max_tokens=150, **ours) for ours, _ in cases]
    results = [result.outputs[0].token_ids for result in engine.generate([PROMPT] * 6, params)]
    model = oracle(tiny)
    for result, (_, theirs) in zip(results, cases, strict=True):
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=150, **theirs)
        assert result == expected[0, len(PROMPT) :].tolist()
    assert len(set(map(tuple, results))) == len(cases)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 1), (-1, 0.4)])
def test_presence_and_frequency_count_only_the_output(engine, tiny, presence, frequency):
    params = replace(FORCED, presence_penalty=presence, frequency_penalty=frequency, logprobs=0)
    plain, penalised = engine.generate([PROMPT[:5], PROMPT], [FORCED, params])
    assert plain.outputs[0].token_ids == tokens(engine, FORCED, PROMPT[:5])
    output = penalised.outputs[0]
    assert output.token_ids != tokens(engine, FORCED)
    rows = log_probs(oracle(tiny), PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    for position, (row, chosen) in enumerate(zip(rows, output.token_ids, strict=True)):
        assert output.token_logprobs[position] == pytest.approx(float(row[chosen]), abs=1e-3)
        for token, count in Counter(output.token_ids[:position]).items():
            row[token] -= presence + frequency * count
        assert chosen == row.argmax()


def test_the_ends_of_the_filters(engine):
    hot = replace(FORCED, temperature=1, seed=0)
    for narrow in ({"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}):
        assert tokens(engine, replace(hot, **narrow)) == tokens(engine, FORCED)
    for wide in ({"top_p": 1}, {"top_k": 0}, {"top_k": -1}, {"top_k": 10**30}, {"min_p": 0}):
        assert tokens(engine, replace(hot, **wide)) == tokens(engine, hot)
    assert tokens(engine, hot) != tokens(engine, FORCED)


def test_each_request_gets_the_logprobs_that_it_asked_for(engine):
    params = [replace(FORCED, max_tokens=2, logprobs=count) for count in (None, 0, 4)]
    none, chosen, four = (result.outputs[0] for result in engine.generate([PROMPT] * 3, params))
    assert (none.token_logprobs, none.top_logprobs) == (None, None)
    assert chosen.top_logprobs == [{}, {}]
    assert [len(top) for top in four.top_logprobs] == [4, 4]
    assert chosen.token_logprobs == [max(top.values()) for top in four.top_logprobs]


TWO_SAMPLES = """
import random, sys, torch
random.seed(0), torch.manual_seed(0)
from polyrail import Engine, SamplingParams
engine = Engine(sys.argv[1])
for seed in (None, 7):
    params = SamplingParams(max_tokens=30, temperature=1, ignore_eos=True, seed=seed)
    print(engine.generate("Hello", params)[0].outputs[0].token_ids)
"""


def test_fresh_processes_agree_only_when_seeded(tiny):
    first, second = (run_python(TWO_SAMPLES, tiny).splitlines() for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_global_random_state_is_untouched(tiny):
    before = random.getstate(), torch.get_rng_state().tolist()
    with Engine(tiny) as engine:
        tokens(engine, replace(FORCED, temperature=1))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_unset_fields_come_from_the_checkpoint(engine, tmp_path):
    stored = {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.4}
    path = write_tiny(tmp_path) / "generation_config.json"
    edit_json(path, do_sample=True, max_new_tokens=25, **stored)
    unset = SamplingParams(seed=3, ignore_eos=True)
    with Engine(tmp_path) as sampling:
        assert tokens(sampling, unset) == tokens(engine, replace(unset, max_tokens=25, **stored))
        plain = replace(FORCED, temperature=0, repetition_penalty=1)
        assert tokens(sampling, plain) == tokens(engine, FORCED)
    edit_json(path, do_sample=False, repetition_penalty=None)
    with Engine(tmp_path) as greedy:
        assert tokens(greedy, unset) == tokens(engine, FORCED)[:25]


def test_the_checkpoints_lengths_count_the_prompt(tmp_path):
    edit_json(write_tiny(tmp_path) / "generation_config.json", max_length=30, min_length=20)
    with Engine(tmp_path) as engine:
        assert len(tokens(engine, SamplingParams(ignore_eos=True))) == 30 - len(PROMPT)
        assert len(tokens(engine, SamplingParams(logit_bias={EOS: 99}))) == 20 - len(PROMPT) + 1
        assert len(tokens(engine, FORCED)) == 60
        # A prompt that is past the checkpoint's default has the rest of the context.
        for length in (30, 400):
            output = tokens(engine, SamplingParams(ignore_eos=True), random_ids(length))
            assert len(output) == engine.max_length - length
