"""The key and the limits."""

import json
import socket
from contextlib import ExitStack

import openai
import pytest

from polyrail import OptionError
from polyrail.cli.main import main
from polyrail.server.options import ServerOptions
from tests.server.servers import KEY, NAME, error_of, held, on_a_thread, until

COMPLETE = "/v1/completions"
SHORT = {"prompt": "Hello", "max_tokens": 1}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def strict(tiny):
    with on_a_thread(tiny, max_queue=3, max_body_bytes=1000) as served:
        yield served


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_the_key_guards_every_route_but_health_and_the_page(small, given):
    paths = small.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) == 19
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/../metrics")]:
        response = small.http.request(method, path, headers={"Authorization": given.encode()})
        if path == "/health":
            assert response.status_code == 200
        elif path.startswith("/v1/messages"):
            assert response.json()["error"]["type"] == "authentication_error"
        else:
            assert error_of(response, 401)["code"] == "invalid_api_key"
    assert small.http.get("/", headers={"Authorization": given.encode()}).status_code == 200


def test_a_large_body_is_refused_declared_or_not(strict):
    fitting = json.dumps(SHORT).encode().ljust(1000)
    assert strict.http.post(COMPLETE, content=fitting, headers=JSON).status_code == 200
    error_of(strict.http.post(COMPLETE, content=iter([fitting, b" "]), headers=JSON), 413)
    with strict.send({"prompt": "a" * 2000}, withhold=2000) as unsent:
        assert unsent.recv(12) == b"HTTP/1.1 413"


def test_nesting_is_limited_and_brackets_in_strings_do_not_count(small):
    def nested(depth):
        text = '\\"' + "[" * 100 + "\\"
        return SHORT | {"user": text, "metadata": json.loads("[" * depth + "]" * depth)}

    assert small.http.post(COMPLETE, json=nested(63)).status_code == 200
    assert "64 deep" in error_of(small.http.post(COMPLETE, json=nested(64)), 400)["message"]


def test_a_full_queue_says_when_to_come_back(strict):
    with held(strict.engine), ExitStack() as connections:
        connections.enter_context(strict.send(SHORT | {"n": 2}))
        connections.enter_context(strict.send(SHORT | {"stream": True}))
        until(lambda: strict.metrics()["requests_waiting"] == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            strict.openai.completions.create(model=NAME, **SHORT, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert strict.http.get("/health").status_code == 200
    strict.wait_until_idle()
    assert strict.http.post(COMPLETE, json=SHORT | {"n": 3}).status_code == 200


@pytest.mark.parametrize("options", [{"api_key": ""}, {"host": " "}, {"port": 70000}])
def test_options_that_cannot_be_meant_are_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        ServerOptions(**options)


def test_a_port_in_use_is_told_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model", "./nowhere", "--port", str(port)]) == 1
    assert f"error: Cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err
