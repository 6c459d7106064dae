"""What a request asks for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from polyrail.checks import Checks, is_integer, make_numbers_plain
from polyrail.core.schemas import plain_schema
from polyrail.errors import RequestError

MAX_MAGNITUDE = 1e6
"""Bounds temperatures, penalties and biases, so that float32 logits stay finite."""
MAX_OUTPUTS = 65536
MAX_LENGTH_PENALTY = 30
"""Bounds the length penalty, so that a length to its power stays finite."""
OFF = -1
"""For a forced token: there is none, whatever the checkpoint says."""
FILTERS = ("top_k", "top_p", "min_p")
STRUCTURES = ("json_schema", "regex", "choices", "grammar")

check = Checks(RequestError)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt.

    A field left as None takes the checkpoint's `generation_config.json`, and is otherwise off.
    """

    max_tokens: int | None = None
    """The most tokens to generate. By default, what the context has left."""
    min_tokens: int | None = None
    """No stop token or stop string ends the output before it has this many tokens."""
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
    """How many outputs to sample, or how many of the best beams to return."""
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
    """No n-gram of this size may occur twice, the prompt included. 0 is off."""
    logit_bias: Mapping[int, float] | None = None
    """Added to the logits of the given token ids. Minus infinity bans a token."""
    json_schema: Mapping[str, Any] | str | None = None
    """Make the output a JSON document that is valid under this schema."""
    regex: str | None = None
    """Make the whole output match this regular expression."""
    choices: Sequence[str] | None = None
    """Make the output exactly one of these strings."""
    grammar: str | None = None
    """Make the output follow this context-free grammar, written in GBNF or Lark."""
    bad_words: Sequence[str] | None = None
    """Strings that the output may not contain, however they are split into tokens."""
    allowed_token_ids: Sequence[int] | None = None
    """The only tokens that may be chosen. List an end-of-sequence token too, if one may be."""
    logprobs: int | None = None
    """Report log-probabilities: each chosen token's, and those of this many best tokens."""
    prompt_logprobs: bool = False
    """Report the log-probability of each prompt token."""
    num_beams: int | None = None
    """Search with this many beams. 1 is off."""
    num_beam_groups: int | None = None
    """Split the beams into groups, each of which avoids the tokens of those before it."""
    diversity_rate: float | None = None
    """With beam groups, the penalty for a token that an earlier group chose. Without, the
    penalty for each rank among one beam's candidates."""
    length_penalty: float | None = None
    """A beam's score is its log-probability over its length to this power. By default, 1."""
    length_penalty_form: Literal["plain", "gnmt"] | None = None
    """With `gnmt`, the length penalty uses (5 + length) / 6 in place of the length."""
    early_stopping: bool | Literal["never"] | None = None
    """End a search once enough beams have finished (true), or no better one is likely (false)
    or possible (never)."""
    forced_bos_token_id: int | None = None
    """The first token of the output. -1 is off."""
    forced_eos_token_id: int | None = None
    """The last token of an output that reaches `max_tokens`. -1 is off."""
    forced_prefix: str | Sequence[int] | None = None
    """Text or token ids that the output starts with, after the forced first token."""
    source_language: str | None = None
    """For a translation model: the prompt's language, such as en_XX."""
    target_language: str | None = None
    """For a translation model: the output's language."""
    truncate: Literal["left", "right"] | None = None
    """Cut a prompt that is too long from this side, instead of refusing it."""
    priority: int = 0
    """Requests with a lower number are scheduled first and preempted last. It may be negative."""
    lora: str | None = None
    """The name of a loaded adapter to answer with. By default, the base model answers."""

    def __post_init__(self) -> None:
        make_numbers_plain(self)
        for name in ("min_tokens", "no_repeat_ngram_size", "logprobs"):
            check.integer(name, getattr(self, name), low=0)
        check.integer("max_tokens", self.max_tokens, low=1)
        if not (is_integer(self.n) and 1 <= self.n <= MAX_OUTPUTS):
            raise RequestError(f"n must be an integer from 1 to {MAX_OUTPUTS}, not {self.n!r}.")
        check.integer("top_k", self.top_k, low=-1)
        check.integer("seed", self.seed)
        check.integer("priority", self.priority)
        if not isinstance(self.lora, str | None):
            raise RequestError(f"lora must be the name of an adapter, not {self.lora!r:.60}.")
        check.number("temperature", self.temperature, 0, MAX_MAGNITUDE)
        check.number("top_p", self.top_p, 0, 1)
        check.number("min_p", self.min_p, 0, 1)
        penalty = self.repetition_penalty
        check.number("repetition_penalty", penalty, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE)
        check.number("presence_penalty", self.presence_penalty, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        check.number("frequency_penalty", self.frequency_penalty, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        check.flag("ignore_eos", self.ignore_eos)
        check.flag("prompt_logprobs", self.prompt_logprobs)
        check.choice("truncate", self.truncate, ("left", "right"))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        self._check_search()
        self._check_forcing()
        # Copies, so that the caller's later edits cannot reach a running request.
        object.__setattr__(self, "stop", _strings("stop", self.stop))
        object.__setattr__(self, "bad_words", _strings("bad_words", self.bad_words))
        object.__setattr__(self, "choices", _strings("choices", self.choices))
        for name, unset in (("stop_token_ids", ()), ("allowed_token_ids", None)):
            ids = getattr(self, name)
            object.__setattr__(self, name, unset if ids is None else _token_ids(name, ids))
        self._check_constraints()
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        object.__setattr__(self, "forced_prefix", _prefix(self.forced_prefix))
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", plain_schema(self.json_schema, "json_schema"))

    @property
    def filters(self) -> bool:
        """Whether top_k, top_p or min_p is on."""
        return (self.top_k or 0) > 0 or self.top_p not in (None, 1) or bool(self.min_p)

    @property
    def structure(self) -> str | None:
        """The name of the field that constrains the output with a grammar, if one does."""
        return next((name for name in STRUCTURES if getattr(self, name) is not None), None)

    @property
    def diverse(self) -> bool:
        return (self.num_beam_groups or 1) > 1 or bool(self.diversity_rate)

    def _check_constraints(self) -> None:
        if len(given := [name for name in STRUCTURES if getattr(self, name) is not None]) > 1:
            raise RequestError(f"{' and '.join(given)} each describe the whole output. Give one.")
        for name in ("regex", "grammar"):
            if not isinstance(text := getattr(self, name), str | None) or text == "":
                raise RequestError(f"{name} must be a string that is not empty, not {text!r:.60}.")
        for name in ("choices", "allowed_token_ids"):
            if getattr(self, name) == ():
                raise RequestError(f"{name} is empty, so nothing is allowed. List at least one.")

    def _check_search(self) -> None:
        check.integer("num_beams", self.num_beams, low=1)
        check.integer("num_beam_groups", self.num_beam_groups, low=1)
        check.number("diversity_rate", self.diversity_rate, 0, MAX_MAGNITUDE)
        check.number("length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)
        check.choice("length_penalty_form", self.length_penalty_form, ("plain", "gnmt"))
        stopping = self.early_stopping
        if not (isinstance(stopping, bool | None) or stopping == "never"):
            raise RequestError(f"early_stopping must be true, false or 'never', not {stopping!r}.")

        beams, groups = self.num_beams, self.num_beam_groups or 1
        if beams == 1 and self.diverse:
            raise RequestError("num_beam_groups and diversity_rate need a num_beams above 1.")
        if beams is None or beams == 1:
            return
        if self.n > beams:
            raise RequestError(f"n ({self.n}) must not exceed num_beams ({beams}).")
        if beams % groups:
            raise RequestError(f"num_beam_groups ({groups}) must divide num_beams ({beams}).")
        if self.filters:
            raise RequestError(
                "top_k, top_p and min_p are for sampling, and beam search does not sample. "
                "Leave them out, or set num_beams to 1."
            )

    def _check_forcing(self) -> None:
        check.integer("forced_bos_token_id", self.forced_bos_token_id, low=OFF)
        check.integer("forced_eos_token_id", self.forced_eos_token_id, low=OFF)
        for name in ("source_language", "target_language"):
            if not isinstance(code := getattr(self, name), str | None):
                raise RequestError(f"{name} must be a code such as 'en_XX', not {code!r}.")
        if self.target_language is not None and self.forced_bos_token_id is not None:
            raise RequestError(
                "target_language and forced_bos_token_id both set the first token. Give one."
            )


Params = SamplingParams | Sequence[SamplingParams] | None
"""For many prompts: one for all, or one for each."""


class CheckedIds(tuple[int, ...]):
    """A request's parameters are copied for each of its prompts, and its ids are checked once."""


def _prefix(prefix: object) -> str | tuple[int, ...] | None:
    if isinstance(prefix, str | CheckedIds | None):
        return prefix
    if isinstance(prefix, Sequence) and all(map(is_integer, prefix)):
        return CheckedIds(map(int, prefix))
    raise RequestError(f"forced_prefix must be text or a list of token ids, not {prefix!r:.60}.")


def _strings(name: str, given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    strings = [given] if isinstance(given, str) else given
    if isinstance(strings, Sequence) and all(isinstance(one, str) and one for one in strings):
        return tuple(strings)
    raise RequestError(
        f"{name} must be one or more strings, none of them empty, not {given!r:.200}."
    )


def _token_ids(name: str, ids: object) -> tuple[int, ...]:
    if isinstance(ids, CheckedIds):
        return ids
    if isinstance(ids, Sequence | set | frozenset) and all(map(is_integer, ids)):
        return CheckedIds(map(int, ids))
    raise RequestError(f"{name} must be a list of token ids, not {ids!r:.200}.")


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
            value = math.nan if bias is None else bias
            check.number(f"logit_bias[{token}]", value, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    return {int(token): float(bias) for token, bias in biases.items()}
