"""Clients that leave, stall or send much; and the ends of a server's life."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import httpx
import openai
import pytest

from polyrail import PolyrailError
from polyrail.ops import NO_TOKEN
from tests.internals import runner_of
from tests.server.servers import NAME, PATIENCE, error_of, held, in_a_process, on_a_thread, until
from tests.support import scripted

COMPLETE = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 1}
LONG = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True}


def open_stream(served, tokens=500):
    options = {"max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    return served.openai.completions.create(model=NAME, prompt="Hello", stream=True, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("steps", "state"), [(0, "waiting"), (3, "running")])
def test_a_disconnect_frees_its_request_with_no_further_step(small, stream, steps, state):
    with held(small.engine) as permits:
        with small.send(LONG | {"stream": stream}):
            for _ in range(steps):
                permits.release()
            until(lambda: small.metrics()[f"requests_{state}"] == 1)
        small.wait_until_idle()


def test_a_bad_request_does_not_disturb_a_stream(small):
    with held(small.engine) as permits:
        permits.release()
        stream = open_stream(small, tokens=3)
        next(stream)
        for prompt in ("", [], [[]]):
            error_of(small.http.post(COMPLETE, json={"prompt": prompt}), 400)
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None, "length"]


def test_a_request_that_fails_on_the_way_tells_its_client(small):
    create = partial(small.openai.completions.create, model=NAME, prompt="Hello")
    with scripted([65, NO_TOKEN]):
        with pytest.raises(openai.BadRequestError, match="No token can be chosen"):
            create()
        with pytest.raises(openai.APIError, match="No token can be chosen"):
            list(create(stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_holds_nobody_up_and_loses_its_seat(tiny, stream):
    wordy = {"prompt": "a" * 400, "max_tokens": 1, "n": 8, "echo": True, "logprobs": 20}
    with on_a_thread(tiny, max_queue=9, client_timeout=0.5) as served:
        served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with served.send(wordy | {"stream": stream}) as stalled:
            stalled.recv(1, socket.MSG_PEEK)
            assert served.status_of(SHORT) == 200
            until(lambda: served.status_of(SHORT | {"n": 9}) == 200)
            received = stalled.makefile("rb").read()
    assert received.startswith(b"HTTP/1.1 200")
    assert b'"index":7' not in received


def test_a_body_that_never_comes_is_given_up_on(tiny):
    with on_a_thread(tiny, client_timeout=0.05) as served, served.send(SHORT, withhold=1) as slow:
        assert slow.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_long_prompts_block_neither_the_event_loop_nor_short_ones(small):
    tokenizer, reading, go_on = small.engine.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode_plain

    def slowly(text):
        if len(text) > 1000:
            reading.set()
            go_on.wait(PATIENCE)
        return encode(text[:1000])

    with mock.patch.object(tokenizer, "encode_plain", slowly), ThreadPoolExecutor(40) as clients:
        body = {"prompt": "a" * 70_000}
        long = [clients.submit(small.http.post, COMPLETE, json=body) for _ in range(40)]
        reading.wait(PATIENCE)
        assert small.http.post(COMPLETE, json=SHORT).status_code == 200
        assert not any(one.done() for one in long)
        go_on.set()
    assert {error_of(one.result(), 400)["code"] for one in long} == {"context_length_exceeded"}


@pytest.mark.parametrize(
    ("slow", "body"),
    [
        (
            "polyrail.core.sampling.structured_output.compiler.check_cost",
            {"json_schema": {"type": "null"}},
        ),
        (
            "polyrail.server.completions.CompletionLogprobs.add",
            {"echo": True, "logprobs": 1, "stream": True},
        ),
    ],
)
def test_slow_schemas_and_echoes_hold_nobody_else_up(small, slow, body):
    begun, go_on = threading.Event(), threading.Event()
    count = 40 if "json_schema" in body else 1  # more than asyncio has threads

    def slowly(*_):
        begun.set()
        go_on.wait(PATIENCE)
        go_on.set()

    with mock.patch(slow, slowly), ThreadPoolExecutor(count) as clients:
        held_up = [
            clients.submit(small.http.post, COMPLETE, json=SHORT | body) for _ in range(count)
        ]
        assert begun.wait(PATIENCE)
        until(lambda: count == 1 or small.state._num_queued == count)
        assert small.status_of(SHORT) == 200
        assert not go_on.is_set()
        go_on.set()
    assert {one.result().status_code for one in held_up} == {200}


def test_the_metrics_count_what_happened(small):
    before = small.wait_until_idle()
    body = {"prompt": "metrics " * 9, "max_tokens": 5, "ignore_eos": True}
    for stream in (False, True):
        small.http.post(COMPLETE, json=body | {"stream": stream})
    small.http.get("/no/such/route")
    after = small.wait_until_idle()
    expected = {
        "prompt_tokens_total": 144,
        "generated_tokens_total": 10,
        "prefix_hit_tokens_total": 64,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "http_requests_total /v1/completions 200": 2,
        "http_requests_total other 404": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected


def test_when_the_engine_dies_everyone_hears_and_the_server_fails(tiny):
    with on_a_thread(tiny) as served, ThreadPoolExecutor(1) as client:
        with held(served.engine):
            stream = open_stream(served)
            whole = client.submit(served.http.post, COMPLETE, json=LONG)
            until(lambda: served.metrics()["requests_waiting"] == 2)
            runner_of(served.engine).forward = mock.Mock(side_effect=RuntimeError("on fire"))
        with pytest.raises(openai.APIError, match="on fire"):
            list(stream)
        assert error_of(whole.result(), 503)["type"] == "server_error"
        with pytest.raises(httpx.HTTPError):  # a 503, and soon no connection
            served.http.get("/health").raise_for_status()
        with pytest.raises(PolyrailError, match="The engine died: on fire"):
            served.life.result(PATIENCE)


def test_a_drain_that_takes_too_long_ends_with_errors(tiny):
    with on_a_thread(tiny, drain_timeout=0.05) as served, held(served.engine):
        stream = open_stream(served)
        served.drain()
        with pytest.raises(openai.APIError, match="closed"):
            list(stream)
        assert served.life.result(PATIENCE) is None


def test_sigterm_lets_open_requests_finish(tiny):
    with in_a_process(tiny) as served, served.send(SHORT | {"stream": True}, withhold=1) as begun:
        assert served.status_of(SHORT) == 200  # so the server has seen the other one too
        served.process.send_signal(signal.SIGTERM)
        until(lambda: not served.listens())
        begun.sendall(b"}")
        assert b"data: [DONE]" in begun.makefile("rb").read()
        assert served.process.wait(PATIENCE) == 0
        assert served.log().count("\n") == 3  # The address, and a line for each request.
