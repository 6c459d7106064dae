"""What an operator needs: ids, the log, CORS, defaults, and limits that keep the server up."""

import json
import logging
import os
import socket
import threading
from contextlib import ExitStack
from unittest import mock

import pytest

import polyrail
from polyrail.server import logs, run, service
from polyrail.server.options import ServerOptions
from tests.server.servers import HELLO, NAME, PATIENCE, error_of, on_a_thread, until
from tests.server.test_requests import CHAT, COMPLETE, settled

ORIGIN = "https://app.example"
PREFLIGHT = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST", "Authorization": ""}
SHORT = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def configured(tiny):
    options = {"allowed_origins": [ORIGIN], "model_aliases": ["other"], "client_timeout": 0.2}
    template = {"chat_template": "{{ mood }}{{ enable_thinking }}{{ messages[0].content }}"}
    defaults = '{"mood": "calm", "enable_thinking": true}'
    with on_a_thread(tiny, template, chat_template_kwargs=defaults, **options) as served:
        yield served


def test_every_answer_has_an_id_and_a_clients_own_is_kept_if_it_is_safe(small):
    def id_of(path, **headers):
        return small.http.get(path, headers=headers).headers["x-request-id"]

    assert (
        len(
            {
                id_of("/health"),
                id_of("/health"),
                id_of("/absent"),
                id_of("/version", Authorization=""),
            }
        )
        == 4
    )
    assert id_of("/health", **{"X-Request-Id": "mine-1"}) == "mine-1"
    assert id_of("/health", **{"X-Request-Id": "a status=500"}).startswith("req_")


def test_the_version_and_the_histograms(small):
    assert small.http.get("/version").json() == {"version": polyrail.__version__}
    before = small.metrics()
    small.http.post(COMPLETE, json=SHORT)
    after = small.metrics()
    queue, whole = "request_queue_time_seconds", "e2e_request_latency_seconds"
    grown = {name: after[name] - before[name] for name in after if name.startswith((queue, whole))}
    assert (grown[f"{queue}_count"], grown[f"{whole}_count"]) == (1, 1)
    assert 0 < grown[f"{queue}_sum"] < grown[f"{whole}_sum"]


def test_cors_is_off_until_an_origin_is_named(small, configured):
    def allowed(response):
        return response.headers.get("access-control-allow-origin")

    assert allowed(small.http.options(CHAT, headers=PREFLIGHT)) is None
    asking = PREFLIGHT | {"Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = configured.http.options(CHAT, headers=asking)
    assert (preflight.status_code, allowed(preflight)) == (200, ORIGIN)
    assert (
        allowed(configured.http.options(CHAT, headers=asking | {"Origin": "https://b.example"}))
        is None
    )
    refused = configured.http.post(
        COMPLETE, json=SHORT, headers={"Origin": ORIGIN, "Authorization": ""}
    )
    assert (refused.status_code, allowed(refused)) == (401, ORIGIN)


def test_aliases_and_template_defaults(configured):
    assert [model.id for model in configured.openai.models.list()] == [NAME, "other"]
    assert configured.anthropic.models.retrieve("other").display_name == "other"
    bodies = [
        {"model": "other"},
        {"chat_template_kwargs": {"mood": "sad"}},
        {"reasoning_effort": "none"},
    ]
    prompts = [bytes(settled(configured, CHAT, **body).prompt_token_ids) for body in bodies]
    assert prompts == [b"calmTrueHello", b"sadTrueHello", b"calmFalseHello"]


def test_a_seed_makes_a_series_of_requests_repeatable(tiny):
    def seeds():
        with on_a_thread(tiny, seed=3) as served:
            return [settled(served, **body).params.asked.seed for body in ({}, {}, {"seed": 5})]

    first, second, own = seeds()
    assert (first != second, own, seeds()) == (True, 5, [first, second, 5])


def test_the_log_has_a_json_form_and_levels(capfd):
    logger = logging.getLogger("polyrail.requests")
    with logs.server_log(ServerOptions(log_format="json", log_level="WARNING")) as log:
        logger.info("request", extra={"fields": {"status": 200}})
        logger.warning("request", extra={"fields": {"status": 500}})
        logs.announce(log, 'Serving "a"')
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert [{name: one[name] for name in one if name != "time"} for one in lines] == [
        {"level": "warning", "message": "request", "status": 500},
        {"level": "info", "message": 'Serving "a"'},
    ]


def test_a_log_that_nobody_reads_drops_lines_and_says_so(monkeypatch):
    monkeypatch.setattr(logs, "MOST_WAITING_LINES", 5)
    reading, writing = os.pipe()
    writer = logs.BackgroundWriter(writing)
    writer.setFormatter(logs.LineFormatter(is_json=False))
    for _ in range(100):
        logs.announce(writer, "." * 20_000)
    with os.fdopen(reading) as pipe:
        while "lines of this log were dropped" not in pipe.readline():
            logs.announce(writer, ".")
    writer.finish()
    os.close(writing)


@pytest.mark.parametrize(
    "sent", [b"", b"GET /health HTTP/1.1\r\nHost:", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"]
)
def test_a_connection_that_sends_no_whole_headers_is_closed(configured, sent):
    with socket.create_connection(("127.0.0.1", configured.port), timeout=30) as connection:
        connection.sendall(sent)
        if sent.endswith(b"\r\n\r\n"):
            received = b""
            while not received.endswith(b"}"):
                received += connection.recv(4096)
            connection.sendall(b"GET")
        assert connection.recv(1) == b""


def test_at_the_limit_of_connections_an_idle_one_makes_room_and_a_busy_one_stays(tiny):
    with (
        mock.patch.object(run, "most_connections", return_value=4),
        on_a_thread(tiny) as served,
        ExitStack() as stack,
    ):
        busy = stack.enter_context(served.send(SHORT, withhold=1))
        assert served.status_of(SHORT) == 200
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", served.port), 30))
            for _ in range(9)
        ]
        assert served.http.get("/health").status_code == 200
        assert idle[0].recv(1) == b""
        busy.sendall(b"}")
        assert busy.recv(12) == b"HTTP/1.1 200"


def test_the_prompts_of_a_client_that_has_left_are_not_prepared(small):
    begun, go_on, prepare = threading.Event(), threading.Event(), small.engine.prepare

    def slowly(*arguments, **options):
        begun.set()
        go_on.wait(PATIENCE)
        return prepare(*arguments, **options)

    with mock.patch.object(small.engine, "prepare", side_effect=slowly) as prepared:
        with small.send({"prompt": ["a"] * 50, "user": "." * 70_000}):
            assert begun.wait(PATIENCE)
        until(lambda: small.state._num_queued == 0)
        go_on.set()
        small.state._large_bodies.submit(int).result()
    assert prepared.call_count == 1


@pytest.mark.parametrize(("count", "words"), [(4097, "at most 4096"), (100_001, "100,000 arrays")])
def test_too_many_messages_are_refused(small, count, words):
    assert (
        words in error_of(small.http.post(CHAT, json={"messages": HELLO * count}), 400)["message"]
    )


def test_log_probabilities_are_bounded(small, monkeypatch):
    monkeypatch.setattr(service, "MAX_ANSWER_ENTRIES", 60)
    body = {"prompt": "Hello", "n": 2, "logprobs": 2, "ignore_eos": True}
    assert (
        "10 tokens"
        in error_of(small.http.post(COMPLETE, json=body | {"max_tokens": 11}), 400)["message"]
    )
    assert small.http.post(COMPLETE, json=body).json()["usage"]["completion_tokens"] == 20


def test_large_bodies_that_wait_are_bounded_and_small_ones_still_get_in(tiny):
    with on_a_thread(tiny, max_body_bytes=100_000) as served, ExitStack() as connections:
        large = SHORT | {"user": "." * 99_000}
        for _ in range(64):
            connections.enter_context(served.send(large, withhold=1))
        until(lambda: served.status_of(large) == 429)
        assert served.status_of(SHORT) == 200
        connections.close()
        until(lambda: served.status_of(large) == 200)


def test_a_huge_text_is_refused_without_being_tokenised_whole(small):
    tokenizer, text = small.engine.tokenizer, "a" * 10**6
    with mock.patch.object(tokenizer, "encode_plain", wraps=tokenizer.encode_plain) as encode:
        for path in (COMPLETE, CHAT):
            body = {"prompt": text, "messages": [{"role": "user", "content": text}]}
            assert (
                error_of(small.http.post(path, json=body), 400)["code"] == "context_length_exceeded"
            )
    assert [len(call.args[0]) for call in encode.call_args_list] == [100_000] * 2
