"""A request's way to another replica, and its tokens' way back.

Rank 0 alone tokenises it. Its copy is never scheduled: it is given the tokens that the other draws.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from polyrail.core.distributed.link import Link
from polyrail.core.intake import Prompt
from polyrail.core.parallel.replica import Replica
from polyrail.core.params import SamplingParams
from polyrail.core.request import Request
from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.spec import Encoded

News = dict[str, Any]
"""What has become of a request since the last news of it."""


def describe(request: Request, prompt: Prompt, params: SamplingParams) -> str:
    """With the prompt as ids: JSON would change what a template is given."""
    described = {
        "encoded": vars(Encoded(request.prompt, request.truncated, request.annotations)),
        "params": _fields(SamplingParams, params),
    }
    if isinstance(prompt, Chat):  # for what it says of the reply
        described["chat"] = _fields(Chat, prompt) | {"messages": [], "template_kwargs": None}
    try:
        return json.dumps(described, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"With dp, tools must hold only what JSON can ({error}).") from None


def serve(loop: Replica, link: Link) -> None:
    """Runs rank 0's requests, until the link ends. A report follows each step."""
    requests: dict[int, Request] = {}
    numbers: dict[Request, int] = {}
    scored: set[int] = set()

    def forget(number: int) -> None:
        del numbers[requests.pop(number)]
        scored.discard(number)

    while True:
        news: list[News] = []
        for number, described in _messages(link, wait=not loop.busy):
            if described is None:
                if number in requests:
                    loop.abort(requests[number])
                    forget(number)
                continue
            try:
                request = _prepare(loop, described)
            except RequestError as error:
                news.append({"number": number, "error": str(error)})
            else:
                requests[number], numbers[request] = request, number
                loop.submit(request)
        for request in loop.step():
            number = numbers[request]
            news.append({"number": number} | _news(request, scores=number not in scored))
            if len(request.prompt_logprobs or ()) == len(request.prompt):
                scored.add(number)
            if request.finished:
                forget(number)
        link.send(json.dumps({"news": news, "stats": vars(loop.stats())}).encode())


def apply_news(request: Request, news: News) -> None:
    if "error" in news:
        request.error = RequestError(news["error"])
        return
    if "prompt_logprobs" in news:
        request.prompt_logprobs = news["prompt_logprobs"]
        if (best := news["prompt_top_logprobs"]) is not None:
            request.prompt_top_logprobs = [None, *map(_by_id, best[1:])]
    if news["deltas"]:
        request.search = None  # one gives nothing until it is over
        del request.choices[news["outputs"] :]
    for delta in news["deltas"]:
        choice = request.choices[delta["index"]]
        choice.score = delta["score"]
        choice.token_logprobs += delta["token_logprobs"] or ()
        choice.top_logprobs += map(_by_id, delta["top_logprobs"] or ())
        for token in delta["token_ids"]:
            choice.append(token)


def _messages(link: Link, wait: bool) -> list[Any]:
    messages = [link.receive()] if wait else []
    while link.has_message():
        messages.append(link.receive())
    return list(map(json.loads, messages))


def _prepare(loop: Replica, described: dict[str, Any]) -> Request:
    encoded = Encoded(**described["encoded"])
    prompt = Chat(**described["chat"]) if "chat" in described else encoded.ids
    return loop.adopt(prompt, SamplingParams(**described["params"]), encoded)


def _news(request: Request, scores: bool) -> News:
    if request.error is not None:
        return {"error": str(request.error)}
    news: News = {"deltas": list(map(vars, request.take_deltas())), "outputs": len(request.choices)}
    if scores and request.prompt_logprobs:
        news["prompt_logprobs"] = request.prompt_logprobs
        news["prompt_top_logprobs"] = request.prompt_top_logprobs
    return news


def _by_id(values: dict[str, float]) -> dict[int, float]:
    return {int(token): value for token, value in values.items()}


def _fields(kind: Any, record: object) -> dict[str, Any]:
    """Not those that a subclass adds."""
    return {field.name: getattr(record, field.name) for field in fields(kind)}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"these have a {type(value).__name__}")
