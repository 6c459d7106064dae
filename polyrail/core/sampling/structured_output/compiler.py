"""Compiles grammars with llguidance, which is imported only once a request needs it."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from polyrail.core.sampling.structured_output.cost_check import check_cost
from polyrail.core.sampling.structured_output.grammar import ReplyGrammar, Structure
from polyrail.core.sampling.structured_output.matcher import GrammarMatcher
from polyrail.errors import RequestError
from polyrail.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LONGEST = 600_000
"""Characters in a grammar, which holds the schema of every tool that may be called."""
NUM_CACHED = 32
HIDDEN = b"\xff<hidden>"
"""To llguidance, a token that starts with this byte is a special token, and has no text."""


class CompiledGrammar(NamedTuple):
    new_matcher: Callable[[], GrammarMatcher]
    """Each output needs a matcher of its own."""
    check_output: Callable[[str, bool], None] | None
    """As `ReplyGrammar.check`, if the grammar allows more than the schema does."""


class GrammarCompiler:
    """Any thread may use the compiler, and llguidance releases the GIL while it compiles."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._lock = vocab_size, threading.Lock()
        self._tables: dict[Tokenizer, LLTokenizer] = {}
        self.compile = lru_cache(NUM_CACHED)(self._compile)

    def _compile(self, structure: Structure, forced: tuple[int, ...]) -> CompiledGrammar:
        """Outputs start with the `forced` tokens."""
        tokenizer = structure.tokenizer
        if any(tokenizer.token_bytes(token) for token in forced):
            raise RequestError(
                "The forced first token has text, which a grammar cannot allow for. "
                "Set forced_bos_token_id to -1."
            )
        try:
            import llguidance
        except ImportError:
            raise RequestError(
                "Structured output needs the llguidance package. "
                "Install it: pip install llguidance."
            ) from None
        grammar = ReplyGrammar(structure)
        if len(grammar.source) > LONGEST:
            raise RequestError(
                f"The {grammar.subject} makes a grammar of more than {LONGEST:,} characters. "
                "Shorten it, or give fewer tools."
            )
        check_cost(grammar.source, grammar.subject)
        with self._lock:
            if tokenizer not in self._tables:
                vocabulary = GrammarVocabulary(tokenizer, self._vocab_size)
                wrapper = llguidance.TokenizerWrapper(vocabulary)
                self._tables[tokenizer] = llguidance.LLTokenizer(wrapper)
        table, limits = self._tables[tokenizer], llguidance.LLParserLimits(verbose_errors=False)
        start = llguidance.LLMatcher(table, grammar.source, log_level=0, limits=limits)
        if start.is_error():
            raise RequestError(
                f"The {grammar.subject} cannot be enforced ({_reason(start.get_error())}). "
                "Correct that part of it, or leave it out."
            )
        sizes = self._vocab_size, structure.stop_ids, len(forced)
        new_matcher = partial(GrammarMatcher, start, *sizes, grammar.subject)
        if (trial := new_matcher()).banned(list(forced)).all():
            raise RequestError(f"No token can be chosen: {trial.failure}.")
        is_exact = grammar.is_exact and not start.get_grammar_warnings()
        return CompiledGrammar(new_matcher, None if is_exact else grammar.check)


class GrammarVocabulary:
    """A vocabulary as llguidance asks for it. Its EOS is an id past the model's: a request has
    stop ids of its own."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        token_bytes = tokenizer.token_bytes
        self.tokens = [*(token_bytes(token) or HIDDEN for token in range(size)), HIDDEN]
        self.eos_token_id = size
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_plain(text)


def _reason(error: str) -> str:
    """Without the place in the grammar, which the user never saw."""
    first, *others = error.strip().splitlines()
    reason = (first.partition("JSON schema: ")[2] or first).partition(". Enable ")[0]
    details = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    return " ".join([reason, *details])[:300]
