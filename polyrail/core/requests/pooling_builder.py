"""Turns texts into requests to embed or to rerank, or says why the model cannot."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyrail.checks import Checks
from polyrail.core.requests.builder import check_token_ids, from_token_ids, overlong_end
from polyrail.core.requests.capacity import MORE_CACHE, Capacity
from polyrail.core.requests.pooling import EmbeddingRequest, RerankRequest
from polyrail.errors import RequestError
from polyrail.models.decoder import Decoder
from polyrail.models.pooling import PoolingConfig
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.text.pairs import encode_pair
from polyrail.text.spec import Encoded
from polyrail.text.tokenizer import SIDES, Tokenizer
from polyrail.text.truncation import Side

check = Checks(RequestError)


@dataclass(frozen=True)
class PoolingBuilder:
    """Any thread may call its methods."""

    config: PoolingConfig
    tokenizer: Tokenizer | None
    model: Decoder
    capacity: Capacity
    needs_whole_text: bool

    @property
    def max_length(self) -> int:
        return min(self.config.max_length, self.capacity.context_length)

    def embedding(
        self,
        text: str | Sequence[int],
        prompt_name: str | None,
        dimensions: int | None,
        truncate: Side | None,
    ) -> EmbeddingRequest:
        check.choice("truncate", truncate, SIDES)
        check.integer("dimensions", dimensions, low=1)
        most = self.model.head.op.in_features * len(self.config.modes)
        if dimensions is not None and dimensions > most:
            raise RequestError(f"dimensions is {dimensions}, and the model gives only {most}.")
        first_pooled = 0
        if isinstance(text, str):
            prompt = self._prompt(prompt_name)
            text = self._cut(self._cased(prompt + text), truncate)
            encoded = self._tokenizer.encode(text, self.max_length, truncate)
            if prompt and not self.config.pools_prompt:
                first_pooled = self._prompt_length(prompt)
        else:
            encoded = self._given_ids(text, prompt_name, truncate)
        request = EmbeddingRequest(encoded, self.layout(encoded), first_pooled)
        if first_pooled >= len(encoded.ids):
            raise RequestError("The text is empty. Give at least one token.")
        request.dimensions = dimensions or self.config.dimensions
        request.normalizes = self.config.normalizes
        return request

    def rerank(
        self, query: str, documents: Sequence[str], truncate: Side | None
    ) -> Iterator[RerankRequest]:
        """Yields a request for each document. The query is tokenised only once."""
        check.choice("truncate", truncate, SIDES)
        query_ids = self._encode_plain("The query", query, truncate, self._prompt(None))
        for index, document in enumerate(documents):
            try:
                ids = self._encode_plain("A document", document, truncate)
                encoded = encode_pair(self._tokenizer, query_ids, ids, self.max_length, truncate)
                request = RerankRequest(encoded, self.layout(encoded))
            except RequestError as error:
                raise RequestError(f"Document {index}: {error}") from None
            request.index, request.applies_sigmoid = index, self.config.applies_sigmoid
            yield request

    def layout(self, encoded: Encoded) -> PromptInputs:
        """Also checks that the text can run."""
        length, cache = len(encoded.ids), self.capacity.cache
        if length > self.max_length:
            raise self._too_long(str(length))
        check_token_ids("The text", encoded.ids, self.model.vocab_size)
        if (
            cache.blocks_needed(length, chunk=length if self.needs_whole_text else 1)
            > cache.num_blocks
        ):
            raise RequestError(
                f"The text has {length} tokens, which the KV cache cannot hold. "
                f"Shorten it, or {MORE_CACHE}."
            )
        inputs = self.model.layout(encoded.ids, encoded.annotations) if length else PromptInputs([])
        # The scheduler neither chunks a bidirectional prefix nor looks for it in the prefix cache.
        return replace(inputs, bidirectional=length) if self.needs_whole_text else inputs

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("The model has no tokenizer files. Give token ids, not text.")
        return self.tokenizer

    def _prompt(self, name: str | None) -> str:
        prompts = self.config.prompts
        if name is not None and not prompts:
            raise RequestError(
                f"prompt_name is {name!r:.60}, and the checkpoint names no prompts. "
                "Put any prefix that the model expects in the text itself."
            )
        check.choice("prompt_name", name, prompts)
        return prompts.get(name or self.config.default_prompt_name or "", "")

    def _prompt_length(self, prompt: str) -> int:
        """Counts the special tokens before the prompt too, as sentence-transformers does."""
        ids = self._tokenizer.encode(self._cased(prompt)).ids
        return len(ids) - (self._tokenizer.token_bytes(ids[-1]) is None)

    def _cased(self, text: str) -> str:
        """Lowercases as a tokenizer does: not its special tokens, and with no final sigma."""
        if not self.config.lowercases:
            return text
        added = self._tokenizer.spec.vocabulary.added_tokens
        special = "|".join(re.escape(token) for token in added if added[token].is_special)
        pieces = re.split(f"({special or '(?!)'})", text)
        pieces[::2] = ["".join(map(str.lower, piece)) for piece in pieces[::2]]
        return "".join(pieces)

    def _encode_plain(
        self, what: str, text: Any, truncate: Side | None, prompt: str = ""
    ) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"{what} must be a string, not {text!r:.60}.")
        return self._tokenizer.encode_plain(self._cut(self._cased(prompt + text), truncate))

    def _cut(self, text: str, truncate: Side | None) -> str:
        if (found := overlong_end(self._tokenizer, text, self.max_length, truncate)) is None:
            return text
        end, count = found
        if truncate is None:
            raise self._too_long(f"more than {count}")
        return end

    def _given_ids(self, given: Any, prompt_name: str | None, truncate: Side | None) -> Encoded:
        if prompt_name is not None:
            raise RequestError("prompt_name needs text. Token ids are embedded as they are.")
        return from_token_ids(given, self.max_length if truncate else None, truncate)

    def _too_long(self, count: str) -> RequestError:
        return RequestError(
            f"The text is too long: it has {count} tokens, and the model reads at most "
            f"{self.max_length}. Split it, or set truncate to right."
        )
