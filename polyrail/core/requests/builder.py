"""Turns what a user gives into a request that is sure to run, or says why it cannot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from polyrail.checks import is_integer
from polyrail.core.params import SamplingParams
from polyrail.core.requests.adapters import AdapterCatalog
from polyrail.core.requests.capacity import Capacity
from polyrail.core.requests.constraints import ConstraintBuilder
from polyrail.core.requests.defaults import GenerationDefaults
from polyrail.core.requests.request import Request
from polyrail.core.sampling.ngram_bans import NgramIndex
from polyrail.core.sampling.resolved_params import ResolvedParams, forced_tokens
from polyrail.core.sampling.structured_output.grammar import (
    is_structured,
    without_conflicting_defaults,
)
from polyrail.errors import RequestError
from polyrail.models.decoder import Decoder
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.models.vision.language_model import with_images
from polyrail.text.chat import Chat
from polyrail.text.continuation import encode_after, reply_tokenizer
from polyrail.text.image_parts import without_images
from polyrail.text.messages import Conversation, plain_messages
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import Tokenizer
from polyrail.text.truncation import Side

Prompt = str | Sequence[int] | Conversation

HUGE_TEXT = 100_000


def is_conversation(prompt: object) -> bool:
    if isinstance(prompt, Chat):
        return True
    return isinstance(prompt, list | tuple) and any(isinstance(turn, Mapping) for turn in prompt)


def from_token_ids(prompt: Any, limit: int | None, side: Side | None) -> Encoded:
    """Takes a prompt that is given as ids, and cuts it to any `limit`."""
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, list | tuple | range) or not all(map(is_integer, ids)):
        raise RequestError(f"A prompt is a string or a list of token ids, not {prompt!r:.60}.")
    kept = ids[-limit:] if limit and side == "left" else ids[:limit]
    return Encoded(list(map(int, kept)), len(kept) < len(ids))


def overlong_end(
    tokenizer: Tokenizer, text: str, limit: int, side: Side | None = None
) -> tuple[str, int] | None:
    """The end of a huge text that `side` would keep, and its tokens, if those far exceed `limit`.

    Tokenising takes 150 bytes for each character, so the rest of such a text is never read.
    """
    length = max(HUGE_TEXT, 2 * limit)
    if len(text) <= 2 * length:
        return None
    while length < len(text):
        end = text[-length:] if side == "left" else text[:length]
        # Twice the limit leaves room for a cut word, and for what a template may strip.
        if (count := len(tokenizer.encode_plain(end))) > 2 * limit:
            return end, count
        length *= 2
    return None


def check_token_ids(where: str, ids: Iterable[int | None], vocab_size: int) -> None:
    for token in ids:
        if token is not None and not 0 <= token < vocab_size:
            raise RequestError(
                f"{where} has the token id {token}, which is outside the vocabulary "
                f"(0 to {vocab_size - 1})."
            )


def _with_adapter(inputs: PromptInputs, adapter_id: int) -> PromptInputs:
    when_longer = inputs.when_longer and _with_adapter(inputs.when_longer, adapter_id)
    return replace(inputs, adapter_id=adapter_id, when_longer=when_longer)


def _text_in(prompt: Any) -> str:
    """Leaves out the assistant's messages, from which a template may cut long thoughts."""
    if not is_conversation(prompt):
        return prompt if isinstance(prompt, str) else ""
    messages = plain_messages(prompt.messages if isinstance(prompt, Chat) else prompt, [])
    return without_images(
        "\n".join(one["content"] for one in messages if one["role"] != "assistant")
    )


@dataclass(frozen=True)
class RequestBuilder:
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    model: Decoder
    capacity: Capacity
    constraints: ConstraintBuilder
    adapters: AdapterCatalog

    def build(
        self, prompt: Prompt, params: SamplingParams, encoded: Encoded | None = None
    ) -> Request:
        """Any thread may call it. `encoded` is given if rank 0 has tokenised the prompt."""
        self._check_params(params)
        adapter = None if params.lora is None else self.adapters.find(params.lora)
        chat = prompt if isinstance(prompt, Chat) else None
        if structured := is_structured(params, chat):
            self._tokenizer_for("Structured output needs")
            params = without_conflicting_defaults(params)
        params = self.defaults.strategy(params)
        encoded = encoded or self._encode_to_fit(prompt, params)
        ids = encoded.ids
        if not ids or (isinstance(prompt, str) and not prompt):
            raise RequestError("The prompt is empty. Give at least one token.")
        self._check_ids("The prompt", ids)
        inputs = self.model.layout(ids, encoded.annotations)
        if encoded.images:
            is_whole = self.capacity.cache.longest_whole_span > 0
            inputs = with_images(inputs, encoded.images, bidirectional=is_whole)
        inputs, params = self._with_decoder_start(inputs, params)
        if params.prompt_logprobs and (inputs.source or inputs.bidirectional):
            raise RequestError(
                "This model reads its prompt all at once and does not predict it. "
                "Leave prompt_logprobs off."
            )
        resolved = self.constraints.constrain(self._resolve(inputs, params), chat, inputs.tokens)
        tokenizer = self.tokenizer and reply_tokenizer(self.tokenizer, chat, literal=structured)
        max_parallel = self.capacity.max_parallel(inputs, resolved.max_output)
        if adapter:
            inputs = _with_adapter(inputs, adapter.adapter_id)
        request = Request(encoded, inputs, resolved, tokenizer, max_parallel)
        request.adapter = adapter
        return request

    def _check_params(self, params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}.")
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", params.logit_bias or ())
        if (params.logprobs or 0) > (most := self.model.vocab_size):
            raise RequestError(f"logprobs must not exceed the vocabulary's {most}.")
        if params.stop:
            self._tokenizer_for("Stop strings need")
        if params.bad_words:
            self._tokenizer_for("bad_words needs")

    def _check_ids(self, where: str, ids: Iterable[int | None]) -> None:
        check_token_ids(where, ids, self.model.vocab_size)

    def _tokenizer_for(self, what_needs: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{what_needs} a tokenizer, and the model has none.")
        return self.tokenizer

    def _with_decoder_start(
        self, inputs: PromptInputs, params: SamplingParams
    ) -> tuple[PromptInputs, SamplingParams]:
        """Gives an encoder-decoder the token that it starts from, and its target language."""
        if not inputs.source:
            if params.target_language is not None:
                raise RequestError("target_language is for translation models such as mBART.")
            return inputs, params
        stored = self.defaults.start_token_id
        tokens = inputs.tokens if stored is None else [stored]
        if params.target_language is not None:
            tokenizer = self._tokenizer_for("target_language needs")
            language = tokenizer.spec.language(params.target_language).token
            if tokens and tokens[0] in self.defaults.eos_token_ids:  # mBART-50
                params = replace(params, forced_bos_token_id=language, target_language=None)
            else:
                tokens = [language]
        if not tokens:
            raise RequestError(
                "The checkpoint names no token for its decoder to start from. Set target_language, "
                "or put a decoder_start_token_id in its generation_config.json."
            )
        self._check_ids("decoder_start_token_id", tokens)
        return replace(inputs, tokens=tokens), params

    def _resolve(self, inputs: PromptInputs, asked: SamplingParams) -> ResolvedParams:
        defaults, length = self.defaults, len(inputs.tokens)
        wanted, beams = defaults.max_tokens(asked, length), asked.num_beams or 1
        if beams > 1:
            self.capacity.check_beams(inputs, beams, wanted)
        most = self.capacity.output_length(inputs, wanted)
        room = min(most, self.capacity.max_output(inputs, beams))
        if room < 1:  # a family may have added tokens since the prompt's length was checked
            raise RequestError("The prompt leaves no room for an output. Shorten it.")
        params = defaults.complete(asked, length, most)

        prefix = params.forced_prefix or ()
        if isinstance(prefix, str):
            tokenizer = self._tokenizer_for("A forced_prefix of text needs")
            prefix = encode_after(tokenizer, inputs.tokens, prefix)
        self._check_ids("forced_prefix", prefix)
        self._check_ids("forced_bos_token_id", [params.forced_bos_token_id])
        self._check_ids("forced_eos_token_id", [params.forced_eos_token_id])
        eos = params.forced_eos_token_id
        forced = forced_tokens(
            params.forced_bos_token_id, tuple(prefix), eos, most if eos is not None else 0
        )
        if max(forced, default=0) >= most:
            raise RequestError(
                f"forced_prefix takes {max(forced) + 1} tokens, and the output can have {most}. "
                "Shorten it, or raise max_tokens."
            )
        first_free = next(position for position in count() if position not in forced)
        eos_ids = () if params.ignore_eos else defaults.eos_token_ids
        ngram_size = params.no_repeat_ngram_size
        return ResolvedParams(
            asked=params,
            prompt_length=length,
            vocab_size=self.model.vocab_size,
            max_output=room,
            stop_ids=self._known(*eos_ids, *params.stop_token_ids),
            forced=forced,
            banned=self._known(*defaults.banned, *self.model.banned_tokens),
            banned_at={first_free: self._known(*defaults.banned_first)},
            prompt_ngrams=NgramIndex(ngram_size, inputs.tokens) if ngram_size else None,
        )

    def _known(self, *ids: int) -> frozenset[int]:
        return frozenset(token for token in ids if 0 <= token < self.model.vocab_size)

    def _encode_to_fit(self, prompt: Prompt, params: SamplingParams) -> Encoded:
        if not params.truncate:
            self._check_start_fits(prompt)
        capacity, whole = self.capacity, self._encode(prompt, params)
        length = len(whole.ids)
        if params.truncate:
            wanted = self.defaults.max_tokens(params, 1 if capacity.encodes else None)
            wanted = wanted and min(wanted, capacity.context_length)
            limit = capacity.truncated_length(length, wanted, params.num_beams or 1)
            if 0 < limit < length:
                return self._encode(prompt, params, limit)
        capacity.check_prompt(length)
        return whole

    def _check_start_fits(self, prompt: Any) -> None:
        context = self.capacity.context_length
        if self.tokenizer and (found := overlong_end(self.tokenizer, _text_in(prompt), context)):
            raise RequestError(
                f"The prompt is too long: it has more than {found[1]} tokens, and the context "
                f"(max_model_len) holds {context}. Shorten it or set truncate."
            )

    def _encode(self, prompt: Any, params: SamplingParams, limit: int | None = None) -> Encoded:
        side, language = params.truncate if limit else None, params.source_language
        if language is not None and not isinstance(prompt, str):
            raise RequestError("source_language needs a prompt of plain text.")
        if isinstance(prompt, str) or is_conversation(prompt):
            if self.tokenizer is None:
                raise RequestError("The model has no tokenizer files. Give token ids, not text.")
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, limit, side, language=language)
            return self.tokenizer.encode_chat(prompt, limit, side)
        return from_token_ids(prompt, limit, side)
