"""Drives the engine's loop on the command's own thread."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from polyrail.cli.terminal import show
from polyrail.core.options import EngineOptions
from polyrail.core.outputs import RequestOutput
from polyrail.core.params import SamplingParams

if TYPE_CHECKING:
    from polyrail.core.intake import Prompt
    from polyrail.core.loop import Loop
    from polyrail.core.request import Request


def load(model: str, options: EngineOptions) -> "Loop":
    from polyrail.core.loop import Loop

    return Loop(model, options)


def has_chat_template(loop: "Loop") -> bool:
    return loop.tokenizer is not None and loop.tokenizer.has_chat_template


def prepare(loop: "Loop", prompt: "Prompt", params: SamplingParams, raw: bool) -> "Request":
    """Text is a user's turn where the model has a chat template, unless `raw`."""
    if isinstance(prompt, str) and not raw and has_chat_template(loop):
        prompt = [{"role": "user", "content": prompt}]
    return loop.prepare(prompt, params)


def stream(loop: "Loop", request: "Request", stopped: Callable[[], bool] = lambda: False) -> str:
    """Prints a request's one answer as it grows, and returns as much as was printed."""
    text = ""
    loop.submit(request)
    while not request.finished and not stopped():
        loop.step()
        for delta in request.take_deltas():
            show(delta.text, end="")
            text += delta.text
    show("")
    if request.finished:
        request.result()  # raises if the request failed on the way
    else:
        loop.abort(request)
    return text


def as_record(result: RequestOutput) -> dict[str, Any]:
    """A result for programs to read. Log-probabilities appear only where they were asked for."""
    record: dict[str, Any] = {
        "outputs": [
            {name: value for name, value in vars(output).items() if value is not None}
            for output in result.outputs
        ],
        "prompt_tokens": len(result.prompt_token_ids),
        "truncated": result.truncated,
    }
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = result.prompt_token_ids
        record["prompt_logprobs"] = result.prompt_logprobs
    return record
