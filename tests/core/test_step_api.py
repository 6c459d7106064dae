"""`prepare` and `run`, typed options, `info`, and fairness as a caller sees it."""

from dataclasses import fields, replace

import pytest

from polyrail import Engine, EngineOptions, OptionError, RequestError, SamplingParams
from polyrail.core.options import EngineKeywords
from tests.internals import is_idle
from tests.support import random_ids

SHORT = SamplingParams(max_tokens=4, ignore_eos=True)


def test_run_gives_what_generate_gives_step_by_step(engine):
    expected = engine.generate(["one", "two"], [SHORT, replace(SHORT, max_tokens=2)])
    requests = [engine.prepare("one", SHORT), engine.prepare("two", replace(SHORT, max_tokens=2))]
    steps = list(engine.run(requests, stream=True))
    assert list(map(list, steps)) == [requests, requests, requests[:1], requests[:1]]
    assert [request.result() for request in requests] == expected
    streamed = [token for step in steps for delta in step[requests[0]] for token in delta.token_ids]
    assert streamed == expected[0].outputs[0].token_ids


def test_a_run_hears_of_the_steps_that_another_call_ran(engine):
    steps = engine.run([request := engine.prepare("one", SHORT)])
    next(steps)
    engine.generate("two", replace(SHORT, max_tokens=9))
    assert list(steps) == [{request: []}]
    assert len(request.result().outputs[0].token_ids) == 4


def test_a_request_runs_once_and_only_on_its_own_engine(engine, tiny):
    request = engine.prepare("one", SHORT)
    with pytest.raises(RequestError, match="not finished"):
        request.result()
    with Engine(tiny) as other, pytest.raises(RequestError, match="this engine's prepare"):
        list(other.run([request]))
    for wrong in (request, "a prompt"):
        with pytest.raises(RequestError, match="only once"):
            list(engine.run([request, wrong]))
        request = engine.prepare("one", SHORT)
    assert is_idle(engine)


def test_options_come_as_an_object_as_keywords_or_both(tiny):
    assert list(EngineKeywords.__annotations__) == [one.name for one in fields(EngineOptions)]
    with Engine(tiny, EngineOptions(dtype="bf16", block_size=4), block_size=8) as engine:
        assert (engine.info.dtype, engine.info.block_size) == ("bfloat16", 8)
        expected = EngineOptions(dtype="bfloat16", block_size=8, max_batch_tokens=1024)
        assert engine.info.options == expected
    with pytest.raises(OptionError, match="must be an EngineOptions"):
        Engine(tiny, {"dtype": "float32"})


def test_a_short_prompt_behind_a_long_one_is_served_in_the_next_step(tiny):
    with Engine(tiny, max_batch_tokens=16) as engine:
        long, short = engine.prepare(random_ids(500), SHORT), engine.prepare([1, 2], SHORT)
        steps = list(map(list, engine.run([long, None, short])))
    assert steps[:5] == [[], [short], [short], [short], [short]]
    assert len(steps) == 500 // 16 + 4


def test_a_lower_priority_number_goes_first(tiny):
    with Engine(tiny, max_batch_size=1) as engine:
        requests = [engine.prepare([1], replace(SHORT, priority=one)) for one in (1, 0, -5, 0)]
        served = dict.fromkeys(request for step in engine.run(requests) for request in step)
    assert list(map(requests.index, served)) == [2, 1, 3, 0]
    with pytest.raises(RequestError, match="priority must be an integer"):
        SamplingParams(priority="high")
