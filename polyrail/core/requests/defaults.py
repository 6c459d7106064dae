"""What a checkpoint's `generation_config.json` says for the fields that a request leaves unset."""

import logging
import math
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from polyrail.checks import Checks, is_integer
from polyrail.core.params import FILTERS, OFF, SamplingParams
from polyrail.errors import ModelError, RequestError
from polyrail.models.files import config_path, read_json

logger = logging.getLogger(__name__)

FIELDS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "stop_strings": "stop",
    "num_beams": "num_beams",
    "num_beam_groups": "num_beam_groups",
    "diversity_penalty": "diversity_rate",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "forced_bos_token_id": "forced_bos_token_id",
    "forced_eos_token_id": "forced_eos_token_id",
}
NOT_APPLIED = {
    "sequence_bias": [],
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": [],
    "renormalize_logits": False,
}
"""The settings that Polyrail ignores, each with the value at which it would do nothing anyway."""

check = Checks(RequestError)


class GenerationDefaults:
    def __init__(
        self, folder: Path, config: dict[str, Any], tokenizer_stops: Iterable[int]
    ) -> None:
        # Older checkpoints keep these settings in the model's config.
        path = folder / "generation_config.json"
        path, stored = (path, read_json(path)) if path.exists() else (config_path(folder), config)
        stored = {key: value for key, value in stored.items() if value is not None}
        ignored = [key for key, idle in NOT_APPLIED.items() if stored.get(key, idle) != idle]
        try:
            eos = stored.get("eos_token_id", _text_entries(config).get("eos_token_id"))
            self.eos_token_ids = _ids("eos_token_id", eos).union(tokenizer_stops)
            self._read_tokens(stored, ignored)
            self._read_fields(stored)
        except RequestError as error:
            raise ModelError(f"{path}: {error}") from None
        if ignored:
            logger.warning("%s sets %s, which Polyrail does not apply.", path, ", ".join(ignored))

    def strategy(self, params: SamplingParams) -> SamplingParams:
        """Chooses between beam search and sampling. A default yields to what a request sets."""
        beams = params.num_beams or (1 if self._asks_to_sample(params) else self._beams(params))
        if beams == 1:
            return replace(params, num_beams=1, **self._filled(params, ("temperature", *FILTERS)))

        groups, rate = params.num_beam_groups, params.diversity_rate
        if rate is None and groups != 1:
            rate = self._fields.get("diversity_rate")
        if groups is None:
            groups = self._fields.get("num_beam_groups", 1)
            if beams % groups or groups == 1 or not rate:
                groups, rate = 1, params.diversity_rate
        if groups > 1 and not rate:
            raise RequestError("Beam groups would all be alike. Set a diversity_rate above 0.")
        filled = self._filled(params, ("length_penalty", "early_stopping"))
        filled |= dict.fromkeys(FILTERS)
        return replace(
            params, num_beams=beams, num_beam_groups=groups, diversity_rate=rate, **filled
        )

    def sampling(self, params: SamplingParams) -> SamplingParams:
        """Makes an unset temperature the checkpoint's, or else 1, unless there is a search."""
        if params.temperature is not None or self.strategy(params).num_beams != 1:
            return params
        return replace(params, temperature=self._temperature)

    def max_tokens(self, params: SamplingParams, prompt_length: int | None = None) -> int | None:
        """The output length that was asked for. A `max_length` counts once the prompt is known.

        A checkpoint's `max_length` is only a default, so a prompt that has passed it ignores it.
        """
        most: int | None = params.max_tokens or self._fields.get("max_tokens")
        if most is not None or prompt_length is None or self._max_length is None:
            return most
        return self._max_length - prompt_length if prompt_length < self._max_length else None

    def complete(self, params: SamplingParams, prompt_length: int, most: int) -> SamplingParams:
        """Fills in what `strategy` left, for an output of at most `most` tokens."""
        unset = ["min_tokens", "repetition_penalty", "no_repeat_ngram_size", "stop"]
        unset.append("forced_eos_token_id")
        if prompt_length == 1:  # to transformers, it is the second token of the whole sequence
            unset.append("forced_bos_token_id")
        filled = self._filled(params, unset)
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            if getattr(params, name) == OFF:
                filled[name] = None
        least = filled.get("min_tokens", params.min_tokens)
        if least is None:
            least = max(0, self._min_length - prompt_length)
        filled |= {"max_tokens": most, "min_tokens": min(least, most)}
        filled["seed"] = secrets.randbits(64) if params.seed is None else params.seed
        return replace(params, **filled)

    def _filled(self, params: SamplingParams, names: Iterable[str]) -> dict[str, Any]:
        unset = (name for name in names if getattr(params, name) is None)
        return {name: self._fields[name] for name in unset if name in self._fields}

    def _asks_to_sample(self, params: SamplingParams) -> bool:
        if params.diverse or params.length_penalty is not None or params.early_stopping is not None:
            return bool(params.temperature and params.filters)
        if params.temperature is None:
            return bool(params.filters and self._fields["temperature"])
        return params.temperature > 0

    def _beams(self, params: SamplingParams) -> int:
        """The checkpoint's number of beams, or more if the request's `n` and groups need it."""
        beams: int = self._fields.get("num_beams", 1)
        groups: int = params.num_beam_groups or self._fields.get("num_beam_groups", 1)
        return 1 if beams == 1 else math.ceil(max(beams, params.n) / groups) * groups

    def _read_fields(self, stored: dict[str, Any]) -> None:
        self._fields = {field: stored[key] for key, field in FIELDS.items() if key in stored}
        self._temperature: float = stored.get("temperature", 1)
        self._fields["temperature"] = self._temperature if stored.get("do_sample") else 0
        for name, value in self._fields.items():
            SamplingParams(**{name: value})  # one by one: a request never gets two that conflict
        self._max_length: int | None = stored.get("max_length")
        self._min_length: int = stored.get("min_length", 0)
        check.integer("max_length", self._max_length, low=1)
        check.integer("min_length", self._min_length)

    def _read_tokens(self, stored: dict[str, Any], ignored: list[str]) -> None:
        self.start_token_id: int | None = stored.get("decoder_start_token_id")
        check.integer("decoder_start_token_id", self.start_token_id, low=0)

        forced = _ids("forced_eos_token_id", stored.pop("forced_eos_token_id", None))
        if len(forced) == 1:
            [stored["forced_eos_token_id"]] = forced
        elif forced:
            ignored.append("several forced_eos_token_id")

        words = stored.get("bad_words_ids", [])
        if not isinstance(words, list) or not all(isinstance(word, list) for word in words):
            raise RequestError(f"bad_words_ids must be lists of token ids, not {words!r:.60}.")
        if any(len(word) > 1 for word in words):
            ignored.append("bad_words_ids of several tokens")
        bad = _ids("bad_words_ids", [word[0] for word in words if len(word) == 1])
        suppressed = _ids("suppress_tokens", stored.get("suppress_tokens"))
        self.banned = suppressed | (bad - self.eos_token_ids)
        self.banned_first = _ids("begin_suppress_tokens", stored.get("begin_suppress_tokens"))


def _text_entries(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's config keeps the entries of its language model in a section."""
    text = config.get("text_config")
    return text | config if isinstance(text, dict) else config


def _ids(name: str, stored: Any) -> frozenset[int]:
    ids = [one for one in (stored if isinstance(stored, list) else [stored]) if one is not None]
    if not all(map(is_integer, ids)):
        raise RequestError(f"{name} must be an integer, or a list of them, not {stored!r:.60}.")
    return frozenset(ids)
