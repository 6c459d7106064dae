"""Servers on loopback: the command in a process of its own, or the same server on a thread."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.internals import loop_of

PATIENCE = 180
NAME = "served/model"
KEY = "a-key-for-tests"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "Hello"}]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def client_of(url):
    # A proxy that the environment names has no business with loopback.
    options = {"timeout": PATIENCE, "trust_env": False, "verify": False}
    return options | {"base_url": url, "headers": AUTHORISED}


class Served:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(**client_of(self.url))
        self.openai = self.client(openai.OpenAI, openai.DefaultHttpxClient)

    @cached_property
    def anthropic(self):
        return self.client(anthropic.Anthropic, anthropic.DefaultHttpxClient, path="")

    def client(self, kind, transport, path="/v1"):
        http = transport(trust_env=False, verify=False)
        return kind(
            base_url=self.url + path,
            api_key=KEY,
            max_retries=0,
            timeout=PATIENCE,
            http_client=http,
        )

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {
            " ".join([name.removeprefix("polyrail_"), *labels.values()]): value
            for name, labels, value, *_ in samples
        }

    def wait_until_idle(self):
        """Returns the metrics, once no request is left and every block is back."""

        def idle():
            now = self.metrics()
            requests = now["requests_running"] + now["requests_waiting"]
            return not requests and now["kv_cache_free_blocks"] == now["kv_cache_blocks"] and now

        return until(idle)

    def send(self, body, path="/v1/completions", withhold=0):
        """A bare connection that has made a request, and reads nothing unless it is told to."""
        content = json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(head.encode() + content[: len(content) - withhold])
        return connection

    def status_of(self, body):
        with self.send(body) as connection:
            return int(connection.recv(12)[-3:])

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def in_a_process(model, *flags, **popen):
    """Gives a `Served` that also has the `process`, and its `log`."""
    command = [sys.executable, "-m", "polyrail", "serve", "--port", 0]
    command += ["--model", model, "--served-model-name", NAME, *flags] if model else flags
    with (
        NamedTemporaryFile() as file,
        subprocess.Popen(
            list(map(str, command)),
            cwd=Path(__file__).parents[2],
            stdout=file,
            stderr=file,
            **popen,
        ) as process,
    ):
        log = Path(file.name).read_text

        def announced():
            assert process.poll() is None, log()
            return re.search(r"Serving .* at http://127.0.0.1:(\d+)/v1\n", log())

        try:
            served = Served(int(until(announced)[1]))
            served.process, served.log = process, log
            with served.http, served.openai:
                yield served
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def on_a_thread(model, engine_options=None, **options):
    """Gives a `Served` with its `engine`, `state`, `service`, `listener`, `drain()` and `life`."""
    from polyrail import AsyncEngine
    from polyrail.server.options import ServedModel, ServerOptions
    from polyrail.server.run import Server, bound
    from polyrail.server.state import ServerState

    engine = AsyncEngine(model, **engine_options or {})
    options = ServerOptions(api_key=KEY, served_model_name=NAME, **options)
    state = ServerState([(ServedModel(model, engine.info.options, options), engine)], options)
    server = Server(state)
    event_loop = asyncio.new_event_loop()
    with bound("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        listener.listen()
        served = Served(listener.getsockname()[1])
        served.engine, served.drain = engine, lambda: event_loop.call_soon_threadsafe(server.drain)
        served.listener, served.state, (served.service,) = listener, state, state.services
        served.life = thread.submit(event_loop.run_until_complete, server.live(listener))
        try:
            with served.http, served.openai:
                yield served
        finally:
            engine.shutdown()
    event_loop.close()


@contextmanager
def held(engine):
    """Gives a semaphore, and each step that has work to do takes a permit from it."""
    permits, loop = threading.Semaphore(0), loop_of(engine)
    step = loop.step
    loop.step = lambda: step() if not loop.busy or permits.acquire(timeout=0.01) else []
    try:
        yield permits
    finally:
        del loop.step


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    [(name, error)] = response.json().items()
    assert (name, list(error)) == ("error", ["message", "type", "param", "code"])
    return error


def events_of(response):
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") for event in events)
    return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]


def named_events_of(response):
    """The events of the Responses API and of Anthropic's, each of which is named by its type."""
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    pairs = [re.fullmatch("event: (.*)\ndata: (.*)", event).groups() for event in events]
    assert all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]
