"""Times streamed requests to an OpenAI-compatible server.

It uses `http.client`, which adds little time to each chunk, and which follows no redirects, so the
API key is never sent to another host.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from polyrail.errors import OptionError, PolyrailError, first_line

TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class ServerError(PolyrailError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Timing:
    """The timestamps of one request, in seconds from `time.perf_counter`."""

    sent: float
    chunks: list[float] = field(default_factory=list)
    """When each piece of the output came."""
    ended: float = 0
    usage: Mapping[str, int] = field(default_factory=dict)

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.chunks))


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """`url` may end at the host, at /v1, or at a completion route."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, self._port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or parts.scheme not in ("http", "https"):
            raise OptionError(f"--url must look like http://127.0.0.1:8000/v1, not {url!r}.")
        self._connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._host, self._timeout = host, timeout
        self._port = self._port or self._connection.default_port
        path = parts.path.rstrip("/")
        self.names_chat = path.endswith("/chat/completions")
        self._base = path.removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._base}"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise OptionError("The API key has a character that a header cannot. Check it.")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def only_model(self) -> str:
        with self._response("/models") as response:
            names = [str(model["id"]) for model in json.load(response)["data"]]
        if len(names) != 1:
            listed = ", ".join(names) or "no model"
            raise OptionError(f"{self.url} lists {listed:.200}. Name one with --model.")
        return names[0]

    def stream(self, route: str, body: Mapping[str, Any], sent: float) -> Timing:
        """Times one request. `sent` is its scheduled time, so that latency includes queueing."""
        timing, finished = Timing(sent), False
        with self._response(route, body) as response:
            for event in _events(response):
                now = time.perf_counter()
                if event.get("error"):
                    raise ServerError(f"{self.url}{route} failed midway: {_message(event)}")
                for choice in event.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    if _has_token(choice) or (finished and not timing.chunks):
                        timing.chunks.append(now)
                if usage := event.get("usage"):
                    timing.usage = {name: n for name, n in usage.items() if isinstance(n, int)}
        if not finished:
            raise ServerError(f"{self.url}{route} ended its stream with no finish_reason.")
        timing.ended = time.perf_counter()
        return timing

    @contextmanager
    def _response(
        self, route: str, body: Mapping[str, Any] | None = None
    ) -> Iterator[HTTPResponse]:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        where = self.url + route
        try:
            with closing(self._connection(self._host, self._port, timeout=self._timeout)) as link:
                link.request(method, self._base + route, data, self._headers)
                with link.getresponse() as response:
                    if (status := response.status) != 200:
                        raise ServerError(
                            f"{where} answered {status}: {_error_message(response)}", status
                        )
                    yield response
        except TimeoutError:
            raise ServerError(
                f"{where} sent nothing for {self._timeout:g} s (--timeout)."
            ) from None
        except (OSError, HTTPException) as error:
            raise ServerError(
                f"{where} cannot be reached ({first_line(error)}). Check that the server is up."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ServerError(
                f"{where} does not answer as OpenAI's API does. Check --url."
            ) from None


def _events(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data:") and (data := line[5:].strip()):
            if data == b"[DONE]":
                return
            yield json.loads(data)


def _has_token(choice: Mapping[str, Any]) -> bool:
    """Whether a chunk carries a token.

    A completion's token may have empty text, and a chat's first chunk holds only the role.
    """
    if "delta" in choice:
        return any(map((choice["delta"] or {}).get, TEXT_FIELDS))
    return bool(choice.get("text")) or not choice.get("finish_reason")


def _error_message(response: HTTPResponse) -> str:
    try:
        message = _message(json.loads(response.read(10_000)))
    except ValueError:
        message = response.reason
    return message + (" (see --api-key)" if response.status in (401, 403) else "")


def _message(body: object) -> str:
    match body:
        case {"error": {"message": message}} | {"error": message} | {"message": message}:
            return str(message)[:300]
    return str(body)[:300]
