"""Under each input that could overwhelm it, the server answers `/health` and bounds its memory."""

import json
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.server.servers import HELLO, in_a_process, until
from tests.tiny import write_tiny

SLOWEST_HEALTH = 0.5
OPEN_FILES = 1024
CHAT = "/v1/chat/completions"
PROPERTIES = {f"key{at}": {"type": "integer"} for at in range(1000)}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.fixture
def served(model):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

    with in_a_process(model, "--client-timeout", 5, "--threads", 1, preexec_fn=few_files) as served:
        assert served.status_of({"prompt": "a", "max_tokens": 1, "regex": "a"}) == 200
        yield served
        assert "Traceback" not in served.log()


@contextmanager
def watched(served, most_mib):
    """Each probe opens a new connection, as a kubelet does."""
    process, done = psutil.Process(served.process.pid), threading.Event()
    before = process.memory_info().rss

    def watch():
        slowest, largest = 0, before
        while True:
            start = time.perf_counter()
            with socket.create_connection(("127.0.0.1", served.port), 60) as probe:
                probe.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
                assert probe.recv(12) == b"HTTP/1.1 200"
            slowest = max(slowest, time.perf_counter() - start)
            largest = max(largest, process.memory_info().rss)
            if done.wait(0.02):
                return slowest, (largest - before) / 2**20

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield
        finally:
            done.set()
    slowest, growth = watching.result()
    print(f"/health took at most {slowest:.2f} s, and memory grew by {growth:.0f} MiB")
    assert slowest < SLOWEST_HEALTH
    assert growth < most_mib


def test_more_silent_connections_than_open_files(served):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * OPEN_FILES), hard))
    with watched(served, most_mib=30), ExitStack() as stack:
        address = "127.0.0.1", served.port
        silent = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(1500)]
        silent[-1].sendall(b"POST /v1/completions HTTP/1.1\r\nHost")
        assert [connection.recv(1) for connection in silent] == [b""] * len(silent)
    assert "error" not in served.log()


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}},
        {"forced_prefix": "a" * 30_000},
    ],
    ids=["schema", "prefix"],
)
def test_a_thousand_prompts_share_their_work_and_it_ends_with_the_client(served, fields):
    process, body = (
        psutil.Process(served.process.pid),
        {"prompt": list(map(str, range(1000))), **fields},
    )
    with watched(served, most_mib=150):
        with served.send(body):
            time.sleep(3)
        until(lambda: "error=disconnected" in served.log())
        served.wait_until_idle()
        assert (
            served.status_of({"prompt": "a", "max_tokens": 1, "json_schema": {"const": 1}}) == 200
        )
    assert process.cpu_percent(interval=1) < 20


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_with_many_log_probabilities(served, stream):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "stream": stream}
    with watched(served, most_mib=250):
        response = served.http.post(CHAT, json=body | {"max_tokens": 300, "min_tokens": 300})
        assert served.http.post(CHAT, json=body | {"max_tokens": 3000}).status_code == 400
    assert response.text.count('"top_logprobs"') == 128 * 300


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 130_000}),
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 90_000}),
        ("/v1/responses", {"input": [{"role": "user", "content": ""}] * 90_000}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}] * 90_000}]},
        ),
        (CHAT, {"messages": [{"role": "user", "content": "<" * 900}] * 4096}),
        ("/v1/completions", {"prompt": [0] * 2_000_000}),
    ],
    ids=["130,000 messages", "90,000 messages", "items", "results", "long messages", "ids"],
)
def test_a_body_of_the_largest_size_is_refused(served, path, body):
    content = json.dumps(body, separators=(",", ":"))
    with watched(served, most_mib=150):
        for _ in range(3):
            assert served.http.post(path, content=content, headers=JSON).status_code == 400
