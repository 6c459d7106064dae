"""Two replicas, one of them a real process."""

import os
import signal
from dataclasses import dataclass, replace
from datetime import date

import pytest

from polyrail import DeviceError, Engine, RequestError, SamplingParams
from polyrail.text.chat import Chat
from tests.core.parallel.support import greedy, mixed_jobs, wait_until, with_workers
from tests.internals import is_idle, loop_of


@pytest.fixture(scope="module")
def replicas(tiny):
    with with_workers(tiny, dp=2, num_blocks=64) as made:
        yield made


@pytest.fixture(scope="module")
def solo(tiny):
    with Engine(tiny, num_blocks=64) as engine:
        yield engine


def test_either_replica_gives_one_replicas_answers_to_the_bit(replicas, solo):
    engine, _ = replicas
    prompts, params = mixed_jobs()
    prompts.append("The sky 🐳")
    params.append(replace(greedy(40), logit_bias={7: 3.5}, stop="e"))
    prompts.append("{")
    params.append(SamplingParams(max_tokens=20, json_schema={"enum": ["sun", "moon"]}))
    twice = [[one for one in column for _ in range(2)] for column in (prompts, params)]
    assert engine.generate(*twice) == solo.generate(*twice)
    chats = [Chat([{"role": "user", "content": "Hi"}], template_kwargs={"a": 1})] * 2
    assert engine.chat(chats, greedy()) == solo.chat(chats, greedy())
    assert engine.stats().total_blocks == 128
    assert is_idle(engine)


def test_what_json_cannot_carry_reaches_either_replica_as_it_would_one(replicas, solo):
    @dataclass(frozen=True)
    class Tagged(SamplingParams):
        tag: str = "mine"

    engine, _ = replicas
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": "Hi", "sent": date(2024, 1, 1)}]
    chats = [Chat(messages, tools=tools, tool_choice="required", template_kwargs={"f": len})] * 2
    params = Tagged(max_tokens=12, truncate="left", prompt_logprobs=True, logprobs=1)
    assert engine.chat(chats, params) == solo.chat(chats, params)


def test_a_request_goes_to_the_least_loaded_and_can_be_taken_back(replicas):
    engine, _ = replicas
    loop = loop_of(engine)
    requests = [loop.prepare([1, 2, 3], greedy(200)) for _ in range(6)]
    for request in requests[:4]:
        loop.submit(request)
    assert list(loop._sent) == [requests[1], requests[3]]
    while not requests[1].choices[0].generated:
        loop.step()
    for request in (requests[1], requests[3]):
        loop.abort(request)
    for request in requests[4:]:
        loop.submit(request)
    assert list(loop._sent) == requests[4:]
    for request in requests:
        loop.abort(request)
    wait_until(lambda: is_idle(engine), 60)


def test_a_request_that_fails_there_fails_alone(replicas):
    engine, _ = replicas
    impossible = SamplingParams(logit_bias=dict.fromkeys(range(320), -float("inf")))
    with pytest.raises(RequestError, match="Prompt 1: No token can be chosen"):
        engine.generate([[1], [2]], [greedy(), impossible])
    assert len(engine.generate([[1], [2]], greedy())) == 2


def test_a_death_is_noticed_while_idle(replicas):
    engine, (worker,) = replicas
    engine.check_health()
    os.kill(worker.pid, signal.SIGTERM)
    wait_until(lambda: loop_of(engine).local.executor.failure, 10)
    with pytest.raises(DeviceError, match="Rank 1 died of signal 15"):
        engine.generate([1])
