"""A request's `SamplingParams`, settled against the checkpoint, the prompt and the cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from polyrail.core.params import SamplingParams
from polyrail.core.sampling.ngram_bans import NgramIndex
from polyrail.core.sampling.structured_output.matcher import GrammarMatcher
from polyrail.core.sampling.token_masks import TokenMask


@dataclass(kw_only=True, slots=True)
class ResolvedParams:
    """Positions here count from the output's first token."""

    asked: SamplingParams
    """With the checkpoint's defaults, and a `max_tokens` that fits the context."""
    prompt_length: int
    vocab_size: int
    max_output: int
    """`max_tokens`, or less if the cache fills first. Then sampling ends, and a search fails."""
    stop_ids: frozenset[int]
    forced: Mapping[int, int]
    """The token that must come at a position. It overrules every ban."""
    banned: frozenset[int]
    banned_at: Mapping[int, frozenset[int]]
    prompt_ngrams: NgramIndex | None = None
    new_matcher: Callable[[], GrammarMatcher] | None = None
    """For structured output. Each of the `n` outputs has a matcher of its own."""
    check_output: Callable[[str, bool], None] | None = None
    """Takes an output's text, and whether it is whole. It raises if the text breaks its schema."""
    token_masks: tuple[TokenMask, ...] = ()

    filters: tuple[float, float, float, float] | None = field(init=False)
    """(temperature, top_k, top_p, min_p) as `ops.Sample` takes them, or None if greedy."""
    penalties: tuple[float, float, float] | None = field(init=False)
    """(repetition, presence, frequency), or None if all are off."""
    needs_tokens_on_host: bool = field(init=False)
    """Whether the host must see each token before it can prepare the next step."""
    is_constrained: bool = field(init=False)
    """Whether a bias, a ban, a grammar or a forced token applies at any position."""

    def __post_init__(self) -> None:
        asked = self.asked
        top_k = min(max(asked.top_k or 0, 0), self.vocab_size)
        top_p, temperature = 1 if asked.top_p is None else asked.top_p, asked.temperature or 0
        # The filters keep ties, but a user who asks for the one best token means just one.
        is_greedy = not temperature or top_k == 1 or top_p * self.vocab_size <= 1
        self.filters = None if is_greedy else (temperature, top_k, top_p, asked.min_p or 0)
        additive = asked.presence_penalty or 0, asked.frequency_penalty or 0
        penalties = asked.repetition_penalty or 1, *additive
        self.penalties = None if penalties == (1, 0, 0) else penalties
        follows_tokens = self.prompt_ngrams or self.new_matcher or self.token_masks
        self.needs_tokens_on_host = bool(follows_tokens) or asked.num_beams != 1
        bans = self.banned or any(self.banned_at.values()) or (asked.min_tokens and self.stop_ids)
        self.is_constrained = bool(bans or follows_tokens or asked.logit_bias or self.forced)

    def may_stop(self, num_generated: int) -> bool:
        return num_generated >= (self.asked.min_tokens or 0)


@lru_cache(maxsize=4)  # A request's prompts share one map, since a prefix may be long.
def forced_tokens(
    bos: int | None, prefix: tuple[int, ...], eos: int | None, max_tokens: int
) -> Mapping[int, int]:
    """The forced BOS, then the prefix. As in transformers, a forced EOS overrules the BOS."""
    forced = {} if bos is None or prefix[:1] == (bos,) else {0: bos}
    prefix_start = len(forced)
    if eos is not None:
        forced[max_tokens - 1] = eos
    return forced | dict(enumerate(prefix, prefix_start))
