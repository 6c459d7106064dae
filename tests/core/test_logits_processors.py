"""Penalties and n-gram bans read each token once, and agree with reading all of them every time."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers.generation import NoRepeatNGramLogitsProcessor

from polyrail import Engine, SamplingParams
from polyrail.core.sampling.ngram_bans import NgramIndex
from polyrail.devices.cpu import kernels
from tests.internals import loop_of
from tests.support import random_ids


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_ngram_bans_are_those_of_transformers_through_forks_and_drafts(size):
    rng, theirs = random.Random(size), NoRepeatNGramLogitsProcessor(size)
    prompt = rng.choices(range(3), k=3)
    beams = [(NgramIndex(size, prompt).branch(), prompt)]
    for _ in range(300):
        index, tokens = rng.choice(beams)
        draft = rng.choices(range(4), k=rng.randrange(4))
        expected = theirs(torch.tensor([tokens + draft]), torch.zeros(1, 4))[0].isinf().nonzero()
        assert set(index.banned(tokens, draft)) == set(expected.flatten().tolist())
        if rng.random() < 0.03:
            beams.append((index.fork(), tokens.copy()))
        tokens.append(rng.randrange(4))


def test_a_long_ngram_over_equal_tokens_reads_two_tokens_a_step():
    tokens = CountingList([7] * 8000)
    index = NgramIndex(4000, tokens).branch()
    tokens.append(7)
    tokens.reads = 0
    assert set(index.banned(tokens, ())) == {7}
    assert tokens.reads == 2


@pytest.mark.parametrize("strategy", [{"n": 4, "temperature": 1}, {"num_beams": 4}])
def test_a_step_sends_one_token_of_each_sequence_to_the_counts(tiny, strategy):
    params = SamplingParams(max_tokens=12, ignore_eos=True, repetition_penalty=1.3, **strategy)
    add = kernels.ApplyPenalties.add_counts
    with (
        mock.patch.object(
            kernels.ApplyPenalties, "add_counts", autospec=True, side_effect=add
        ) as spy,
        Engine(tiny, graphs=False) as engine,
    ):
        engine.generate(random_ids(300), params)
    first, *later = (len(call.args[2]) for call in spy.call_args_list)
    assert first > 100
    assert later == [4] * 11


def test_slots_are_reused_with_nothing_left_in_them(engine):
    params = SamplingParams(max_tokens=20, repetition_penalty=5, frequency_penalty=2, logprobs=0)
    first = engine.generate(random_ids(20), params)
    for seed in range(1, 20):
        engine.generate(random_ids(200, seed), replace(params, max_tokens=2))
    assert engine.generate(random_ids(20), params) == first
    assert len(loop_of(engine).executor.sampler._process._counts) == 1
