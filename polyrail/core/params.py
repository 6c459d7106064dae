"""What a request asks for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from polyrail.core.checks import Checks, is_integer
from polyrail.errors import RequestError

LARGEST = 1e6
"""Bounds temperatures, penalties and biases, so that float32 logits stay finite."""
MOST_OUTPUTS = 65536

check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt.

    A field left as None takes the checkpoint's `generation_config.json`, and is otherwise off.
    """

    max_tokens: int | None = None
    """The most tokens to generate. By default, what the context has left."""
    min_tokens: int | None = None
    """Nothing stops the output before it has this many tokens."""
    temperature: float | None = None
    """0 is greedy, and is the default unless the checkpoint sets `do_sample`."""
    top_k: int | None = None
    """Sample among this many best tokens. 0 and -1 are off."""
    top_p: float | None = None
    """Sample among the fewest best tokens that hold this much probability. 1 is off."""
    min_p: float | None = None
    """Drop tokens less likely than this fraction of the best one."""
    seed: int | None = None
    """Makes sampling repeatable."""
    n: int = 1
    """How many outputs to draw."""
    stop: Sequence[str] | None = None
    """Strings that end the output. They are matched on text, and left out of it."""
    stop_token_ids: Sequence[int] = ()
    """Tokens that end the output, as the end-of-sequence tokens do."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""
    repetition_penalty: float | None = None
    """Divides the logits of tokens already in the prompt or the output. 1 is off."""
    presence_penalty: float | None = None
    """Subtracted from the logit of each token already in the output."""
    frequency_penalty: float | None = None
    """Subtracted from a token's logit once for each time that it is in the output."""
    no_repeat_ngram_size: int | None = None
    """No run of this many tokens comes twice, the prompt included. 0 is off."""
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of the given token ids. Minus infinity bans a token."""
    logprobs: int | None = None
    """Report log-probabilities: each chosen token's, and those of this many best tokens."""
    prompt_logprobs: bool = False
    """Report the log-probability of each prompt token."""
    truncate: Literal["left", "right"] | None = None
    """Cut a prompt that is too long from this side, instead of refusing it."""

    def __post_init__(self) -> None:
        for name in ("min_tokens", "no_repeat_ngram_size", "logprobs"):
            check.integer(name, getattr(self, name), low=0)
        check.integer("max_tokens", self.max_tokens, low=1)
        if not (is_integer(self.n) and 1 <= self.n <= MOST_OUTPUTS):
            raise RequestError(f"n must be an integer from 1 to {MOST_OUTPUTS}, not {self.n!r}.")
        check.integer("top_k", self.top_k, low=-1)
        check.integer("seed", self.seed)
        check.number("temperature", self.temperature, 0, LARGEST)
        check.number("top_p", self.top_p, 0, 1)
        check.number("min_p", self.min_p, 0, 1)
        check.number("repetition_penalty", self.repetition_penalty, 1 / LARGEST, LARGEST)
        check.number("presence_penalty", self.presence_penalty, -LARGEST, LARGEST)
        check.number("frequency_penalty", self.frequency_penalty, -LARGEST, LARGEST)
        check.flag("ignore_eos", self.ignore_eos)
        check.flag("prompt_logprobs", self.prompt_logprobs)
        check.choice("truncate", self.truncate, ("left", "right"))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        # Copies, so that the caller's later edits cannot reach a running request.
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "stop_token_ids", _stop_ids(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))


def _stop_strings(stop: object) -> tuple[str, ...] | None:
    if stop is None:
        return None
    strings = [stop] if isinstance(stop, str) else stop
    if isinstance(strings, Sequence) and all(isinstance(one, str) and one for one in strings):
        return tuple(strings)
    raise RequestError(f"stop must be one or more strings, none of them empty, not {stop!r}.")


def _stop_ids(ids: object) -> tuple[int, ...]:
    if ids is None:
        return ()
    if isinstance(ids, Sequence | set | frozenset) and all(map(is_integer, ids)):
        return tuple(map(int, ids))
    raise RequestError(f"stop_token_ids must be a list of token ids, not {ids!r}.")


def _biases(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not be {biases!r}.")
    for token, bias in biases.items():
        # JSON can only spell a key as a string.
        if not (is_integer(token) or (isinstance(token, str) and token.isdecimal())):
            raise RequestError(f"logit_bias must have token ids as keys, not {token!r}.")
        if bias != -math.inf:
            check.number(
                f"logit_bias[{token}]", math.nan if bias is None else bias, -LARGEST, LARGEST
            )
    return {int(token): float(bias) for token, bias in biases.items()}
