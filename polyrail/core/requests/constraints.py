"""Builds what constrains a request's tokens. A request's prompts share it, so it is cached."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

from polyrail.core.sampling.resolved_params import ResolvedParams
from polyrail.core.sampling.structured_output.compiler import GrammarCompiler
from polyrail.core.sampling.structured_output.grammar import Structure, is_structured
from polyrail.core.sampling.token_masks import (
    BadWords,
    ReasoningBudget,
    TokenIndex,
    TokenMask,
    all_but,
)
from polyrail.errors import RequestError
from polyrail.text.chat import Chat
from polyrail.text.continuation import is_thinking, reply_tokenizer
from polyrail.text.tokenizer import Tokenizer

NUM_CACHED = 16


class ConstraintBuilder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self._compiler = tokenizer, GrammarCompiler(vocab_size)
        self._vocab_size = vocab_size
        index = cache(lambda decoder: TokenIndex(decoder, vocab_size))
        self._bad_words = lru_cache(NUM_CACHED)(lambda one, words: BadWords(index(one), words))
        self._allowed = lru_cache(NUM_CACHED)(lambda ids: _only(ids, vocab_size))

    def constrain(
        self, params: ResolvedParams, chat: Chat | None, prompt: Sequence[int]
    ) -> ResolvedParams:
        asked, masks = params.asked, list[TokenMask]()
        if asked.allowed_token_ids:
            masks.append(self._allowed(asked.allowed_token_ids))
        if self._tokenizer is not None:
            structured = is_structured(asked, chat)
            decoder = reply_tokenizer(self._tokenizer, chat, literal=structured)
            thinking = is_thinking(self._tokenizer, prompt) if chat and chat.reasoning else False
            if asked.bad_words:
                masks.append(self._bad_words(decoder, asked.bad_words))
            if chat and chat.reasoning_budget is not None and thinking is not False:
                budget = chat.reasoning_budget, self._vocab_size
                masks.append(ReasoningBudget(decoder, prompt, bool(thinking), *budget))
            if structured:
                structure = Structure.of(asked, chat, decoder, params.stop_ids, thinking)
                grammar = self._compiler.compile(structure, tuple(params.forced.values()))
                params = replace(params, **grammar._asdict())
        return replace(params, token_masks=tuple(masks)) if masks else params


def _only(ids: Sequence[int], vocab_size: int) -> TokenMask:
    if not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(f"allowed_token_ids must be in the vocabulary (0 to {vocab_size - 1}).")
    banned = all_but(ids, vocab_size)
    return lambda _: banned
