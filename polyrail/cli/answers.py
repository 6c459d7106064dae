"""What the commands that generate text share: loading, prompting, streaming and JSON results."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import polyrail
from polyrail import EngineOptions, RequestOutput
from polyrail.cli.terminal import show

if TYPE_CHECKING:
    from polyrail import Engine, Request


def load(model: str, options: EngineOptions) -> "Engine":
    """Only this imports torch, so a command can refuse bad arguments without waiting for it."""
    return polyrail.Engine(model, options)


def has_chat_template(engine: "Engine") -> bool:
    return engine.tokenizer is not None and engine.tokenizer.has_chat_template


def as_prompt(engine: "Engine", prompt: Any, raw: bool) -> Any:
    """Text is a user's turn where the model has a chat template, unless `raw`."""
    if isinstance(prompt, str) and not raw and has_chat_template(engine):
        return [{"role": "user", "content": prompt}]
    return prompt


def stream(
    engine: "Engine", request: "Request", stopped: Callable[[], bool] = lambda: False
) -> str:
    """Prints a request's one answer as it grows, and returns as much as was printed."""
    text = ""
    with closing(engine.run([request], stream=True)) as steps:
        for served in steps:
            for delta in served.get(request, ()):
                show(delta.text, end="")
                text += delta.text
            if stopped():
                break
    show("")
    if not stopped():
        request.result()  # raises if the request failed on the way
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
