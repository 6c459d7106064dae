"""Log-probabilities, in the formats of OpenAI's chat and completions routes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from polyrail import Delta
from polyrail.text.detokenizer import Detokenizer
from polyrail.text.tokenizer import Tokenizer

FLOOR = -9999.0
"""JSON has no infinity, and this is what OpenAI sends for an impossible token."""


def chat_logprobs(tokenizer: Tokenizer | None, delta: Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        name, data = token_label(tokenizer, token)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(data)}

    rows = zip(delta.token_ids, delta.token_logprobs or (), delta.top_logprobs or (), strict=True)
    content = (  # It is lazy, because a long answer's entries would take ten times their JSON.
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in best.items()]}
        for token, logprob, best in rows
    )
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Collects a completion's parallel lists. Text offsets continue from one chunk to the next."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._columns: dict[str, list[Any]] = {}
        self.continue_from([], 0)
        self.take()

    def continue_from(self, context: Sequence[int], offset: int) -> None:
        """The next token follows `context`, which decides whether a leading space is shown."""
        self._text = self._tokenizer and Detokenizer(self._tokenizer.token_cache, context)
        self._offset = offset

    def add(
        self,
        tokens: Sequence[int],
        logprobs: Iterable[float | None] | None,
        best: Iterable[Mapping[int, float] | None] | None,
    ) -> None:
        for token, logprob, others in zip(tokens, logprobs or (), best or (), strict=True):
            named: dict[str, float] = {}
            if logprob is not None:  # The token itself is always listed.
                for other, value in {**(others or {}), token: logprob}.items():
                    named.setdefault(token_label(self._tokenizer, other)[0], _finite(value))
            self._columns["tokens"].append(token_label(self._tokenizer, token)[0])
            self._columns["token_logprobs"].append(logprob and _finite(logprob))
            self._columns["top_logprobs"].append(named or None)
            self._columns["text_offset"].append(self._offset)
            self._offset += len(self._text.push(token)) if self._text else 0

    def take(self) -> dict[str, list[Any]]:
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        taken, self._columns = self._columns, {name: [] for name in names}
        return taken


def token_label(tokenizer: Tokenizer | None, token: int) -> tuple[str, bytes]:
    """Return a string that identifies the token, and the bytes that it adds to a text."""
    if tokenizer is None or (data := tokenizer.token_bytes(token)) is None:
        return f"token_id:{token}", b""
    try:
        return data.decode(), data
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _finite(logprob: float) -> float:
    return logprob if logprob > FLOOR else FLOOR
