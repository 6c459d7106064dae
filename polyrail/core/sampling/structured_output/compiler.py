"""Compiles grammars with llguidance, which is imported only once a request needs it."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from polyrail.core.sampling.structured_output.cost_check import check_cost
from polyrail.core.sampling.structured_output.matcher import GrammarMatcher
from polyrail.errors import RequestError
from polyrail.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LONGEST = 500_000
"""Characters in a grammar, which holds the schema of every tool that may be called."""
HIDDEN = b"\xff<hidden>"
"""To llguidance, a token that starts with this byte is a special token, and has no text."""


class GrammarCompiler:
    """Any thread may use the compiler, and llguidance releases the GIL while it compiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tables: dict[Tokenizer, LLTokenizer] = {}

    def compile(
        self,
        grammar: str,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: Collection[int],
        forced: list[int],
    ) -> Callable[[], GrammarMatcher]:
        """Returns what makes a matcher for each output. Outputs start with the `forced` tokens."""
        if len(grammar) > LONGEST:
            raise RequestError(f"The schemas have more than {LONGEST:,} characters. Give fewer.")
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
        check_cost(grammar)
        with self._lock:
            if tokenizer not in self._tables:
                vocabulary = llguidance.TokenizerWrapper(GrammarVocabulary(tokenizer, vocab_size))
                self._tables[tokenizer] = llguidance.LLTokenizer(vocabulary)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        start = llguidance.LLMatcher(self._tables[tokenizer], grammar, log_level=0, limits=limits)
        if start.is_error():
            raise RequestError(
                f"The JSON schema cannot be enforced ({_reason(start.get_error())}). "
                "Correct that part of it, or leave it out."
            )
        new_matcher = partial(GrammarMatcher, start, vocab_size, stop_ids, len(forced))
        if (trial := new_matcher()).banned(forced).all():
            raise RequestError(f"No token can be chosen: {trial.failure}.")
        return new_matcher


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
