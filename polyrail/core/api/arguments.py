"""Reads the arguments of `generate`, `chat` and `stream`, which both engines take alike."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from polyrail.checks import is_integer
from polyrail.core.engine.startup import Loop, start_loop
from polyrail.core.options import EngineOptions
from polyrail.core.params import SamplingParams
from polyrail.core.requests.builder import Prompt, is_conversation
from polyrail.core.requests.request import Request
from polyrail.errors import OptionError, RequestError

Params = SamplingParams | Sequence[SamplingParams] | None


def start(
    model: str | os.PathLike[str], options: EngineOptions | None, overrides: Mapping[str, Any]
) -> Loop:
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"model must be a hub name or a folder, not {model!r:.60}.")
    if not isinstance(options, EngineOptions | None):
        raise OptionError(f"options must be an EngineOptions, not {options!r:.60}.")
    given = {**(vars(options) if options else {}), **overrides}
    return start_loop(os.fspath(model), EngineOptions.named(given))


def as_prompts(one_or_many: Any) -> list[Any]:
    items = _listed(one_or_many)
    if any(isinstance(item, Mapping) or is_conversation(item) for item in items):
        raise RequestError("A prompt is a string or a list of token ids. For messages, use chat.")
    return [items] if items and is_integer(items[0]) else items


def as_conversations(one_or_many: Any) -> list[Any]:
    items = _listed(one_or_many)
    if is_conversation(items):
        items = [items]
    if not all(map(is_conversation, items)):
        raise RequestError(
            'A conversation is a list of messages such as {"role": "user", "content": "Hi"}, '
            "and cannot be empty."
        )
    return items


def prepare_all(
    prepare: Callable[[Prompt, SamplingParams], Request], prompts: list[Any], params: Params
) -> list[Request]:
    each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
    if len(each) != len(prompts):
        raise RequestError(
            f"There are {len(prompts)} prompts and {len(each)} SamplingParams. "
            "Give one for all, or one for each."
        )
    requests = []
    for index, (prompt, its_params) in enumerate(zip(prompts, each, strict=True)):
        with naming_prompt(index, len(prompts)):
            requests.append(prepare(prompt, its_params))
    return requests


def streamable(request: Request) -> Request:
    if request.prompt_logprobs:
        raise RequestError("A stream does not carry prompt_logprobs. Use generate or chat.")
    return request


def claim(prepared: WeakSet[Request], request: Request) -> None:
    """Takes a request out of those that an engine has prepared and not yet run."""
    if request not in prepared:
        raise RequestError("run takes requests from this engine's prepare, and each only once.")
    prepared.remove(request)


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if count == 1:
            raise
        raise RequestError(f"Prompt {index}: {error}") from None


def _listed(given: Any) -> list[Any]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]
