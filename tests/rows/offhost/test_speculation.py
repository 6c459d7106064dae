from dataclasses import replace

import pytest

from polyrail import Engine
from tests.internals import runner_of
from tests.rows.offhost.test_engine import (
    GREEDY,
    PARAMS,
    PROMPTS,
    SMALL,
    assert_alike,
    either_form,
    on_the_cpu,
    waits_of_each_step,
)

FEW_TOKENS = dict.fromkeys([1, 2, 3], 30.0)  # so that outputs repeat themselves


@either_form
@pytest.mark.parametrize("drafter", ["speculate", "draft_model"])
def test_it_gives_the_tokens_of_plain_decoding(tiny, device, drafter):
    params = [replace(one, logit_bias=FEW_TOKENS) for one in PARAMS]
    options = {drafter: "ngram" if drafter == "speculate" else tiny}
    with Engine(tiny, device=device, **options, **SMALL) as engine:
        assert_alike(engine.generate(PROMPTS, params), on_the_cpu(tiny, params=params))
        assert engine.stats().accepted_tokens > 0
        # The prompts fill a graph of 64 rows, so a smaller one has served the steps with drafts.
        assert min(runner_of(engine).graphs.by_kind["piecewise"]) < 64


def test_lookup_adds_no_wait(tiny, runtime):
    with Engine(tiny, device="captured", speculate="ngram", **SMALL) as engine:
        request = engine.prepare(PROMPTS[1], replace(GREEDY, max_tokens=40, logit_bias=FEW_TOKENS))
        assert set(waits_of_each_step(engine, [request])) == {1}
        assert engine.stats().accepted_tokens > 0
