"""`/v1/completions`."""

from collections.abc import Iterator
from typing import Any

from polyrail import Delta
from polyrail.server.answer import ChoicesAnswer
from polyrail.server.bodies import CompletionBody
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json
from polyrail.server.logprobs import CompletionLogprobs
from polyrail.server.options import MAX_ANSWER_ENTRIES
from polyrail.server.service import Service


class Completion(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens can be 0 only with echo.", "max_tokens")
        params = body.params(
            # The engine always draws a token. Where none is wanted, it is dropped.
            max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
            prompt_logprobs=bool(body.echo) and body.logprobs is not None,
        )
        super().__init__(body, service.model, service.prepare(_prompts(service, body), params))
        if body.echo:
            self.has_long_chunks = True
            _check_echo(self.prompt_tokens * (body.n or 1) * (1 + (body.logprobs or 0)))
        self._body, self._tokenizer = body, service.engine.tokenizer
        self._columns: dict[int, CompletionLogprobs] = {}

    def choices(self, index: int, prompt_index: int, delta: Delta) -> Iterator[Json]:
        body, echo = self._body, ""
        if body.max_tokens == 0:
            delta = Delta(index=delta.index, text="", token_ids=[], finish_reason="length")
        if (columns := self._columns.get(index)) is None:
            columns = self._columns[index] = CompletionLogprobs(self._tokenizer)
            if body.echo:
                echo = self._echo(prompt_index, columns)
            columns.continue_from(self.requests[prompt_index].inputs.tokens, len(echo))
        logprobs = None
        if body.logprobs is not None:
            columns.add(delta.token_ids, delta.token_logprobs, delta.top_logprobs)
            logprobs = columns.take()
        text = echo + self.take_text(delta)
        yield {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _echo(self, prompt_index: int, columns: CompletionLogprobs) -> str:
        request, text = self.requests[prompt_index], self._body.prompts[prompt_index]
        if not isinstance(text, str) or request.encoded.truncated:
            text = self._tokenizer.decode(request.prompt_token_ids) if self._tokenizer else ""
        if request.prompt_logprobs is not None:
            columns.add(
                request.prompt_token_ids, request.prompt_logprobs, request.prompt_top_logprobs
            )
        return str(text)


def _prompts(service: Service, body: CompletionBody) -> list[Any]:
    if body.add_special_tokens is not False:
        return body.prompts
    return [
        service.tokenizer.encode_plain(one) if isinstance(one, str) else one for one in body.prompts
    ]


def _check_echo(entries: int) -> None:
    if entries > MAX_ANSWER_ENTRIES:
        raise ApiError(
            400,
            f"The echo would have {entries:,} tokens and alternatives, and may have "
            f"{MAX_ANSWER_ENTRIES:,}. Send fewer prompts, or lower n or logprobs.",
            "echo",
        )
