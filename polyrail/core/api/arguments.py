"""Reads the arguments of `generate`, `chat`, `stream` and `embed` for both engines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from polyrail.checks import is_integer
from polyrail.core.params import Params, SamplingParams
from polyrail.core.requests.builder import Prompt, is_conversation
from polyrail.core.requests.request import Request
from polyrail.errors import PolyrailError, RequestError

Prepared = TypeVar("Prepared")


def as_texts(one_or_many: Any) -> list[Any]:
    items = as_list(one_or_many)
    return [items] if items and is_integer(items[0]) else items


def as_prompts(one_or_many: Any) -> list[Any]:
    items = as_list(one_or_many)
    if any(isinstance(item, Mapping) or is_conversation(item) for item in items):
        raise RequestError("A prompt is a string or a list of token ids. For messages, use chat.")
    return as_texts(items)


def as_conversations(one_or_many: Any) -> list[Any]:
    items = as_list(one_or_many)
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
    return prepare_each(lambda pair: prepare(*pair), list(zip(prompts, each, strict=True)))


def prepare_each(
    prepare: Callable[[Any], Prepared], items: list[Any], noun: str = "Prompt"
) -> list[Prepared]:
    requests = []
    for index, item in enumerate(items):
        try:
            requests.append(prepare(item))
        except RequestError as error:
            raise naming_prompt(error, index, len(items), noun) from error.__cause__
    return requests


def streamable(request: Request) -> Request:
    if request.prompt_logprobs:
        raise RequestError("A stream does not carry prompt_logprobs. Use generate or chat.")
    return request


def naming_prompt(
    error: PolyrailError, index: int, count: int, noun: str = "Prompt"
) -> PolyrailError:
    """Makes a request's error say which of `count` prompts it is about, if there are several."""
    if count > 1 and isinstance(error, RequestError):
        return RequestError(f"{noun} {index}: {error}")
    return error


def as_list(given: Any) -> list[Any]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]
