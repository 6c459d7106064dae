"""Bans that may cover much of the vocabulary: `allowed_token_ids`, `bad_words` and a thought's end.

Each is a function of the output so far and holds no state, so it serves draft tokens and beams too.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from polyrail.errors import RequestError
from polyrail.text.continuation import encode_after
from polyrail.text.messages import check_characters
from polyrail.text.replies.reader import ReplyReader
from polyrail.text.spec import REPLACEMENT
from polyrail.text.tokenizer import Tokenizer

Mask = NDArray[np.bool_]
TokenMask = Callable[[Sequence[int]], Mask | None]
"""Takes the generated tokens, and returns whether each token is banned next, or None if none is."""

MAX_BAD_WORDS, LONGEST_BAD_WORD = 10_000, 200
LONGEST_CHARACTER = 4


def all_but(allowed: Sequence[int], vocab_size: int) -> Mask:
    banned = np.ones(vocab_size, np.bool_)
    banned[list(allowed)] = False
    return banned


class TokenIndex:
    """Finds the tokens that start with a text, or that contain it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        texts = [tokenizer.token_bytes(token) or b"" for token in range(vocab_size)]
        order = sorted(range(vocab_size), key=texts.__getitem__)
        self._ids, self._texts = np.array(order), [texts[token] for token in order]
        self._joined = b"\xff".join(self._texts)  # No UTF-8 text has this byte.
        self._ends = list(accumulate(len(text) + 1 for text in self._texts))

    def starting_with(self, text: bytes) -> NDArray[np.int64]:
        start = bisect_left(self._texts, text)
        return self._ids[start : bisect_left(self._texts, text + b"\xff\xff", start)]

    def containing(self, text: bytes) -> Iterator[int]:
        at = self._joined.find(text)
        while at >= 0:
            place = bisect_left(self._ends, at + 1)
            yield self._ids[place]
            at = self._joined.find(text, self._ends[place])


class BadWords:
    """Bans each token that would complete a word, so no other split into tokens gets around it."""

    def __init__(self, index: TokenIndex, words: Sequence[str]) -> None:
        if len(words) > MAX_BAD_WORDS or max(map(len, words)) > LONGEST_BAD_WORD:
            raise RequestError(
                f"bad_words may have {MAX_BAD_WORDS:,} strings of {LONGEST_BAD_WORD} characters. "
                "Give fewer, or shorter ones."
            )
        check_characters("".join(words))
        self._index, self._words = index, sorted({word.encode() for word in words})
        self._longest = max(map(len, self._words))
        self._always = np.zeros(index.vocab_size, np.bool_)
        added = index.tokenizer.spec.vocabulary.added_tokens
        for word in self._words:
            self._always[list(index.containing(word))] = True
            if (token := added.get(word.decode())) and token.id < index.vocab_size:
                self._always[token.id] = True
        self._completing = lru_cache(maxsize=256)(self._find_completing)

    def __call__(self, generated: Sequence[int]) -> Mask:
        tail, banned = b"", self._always.copy()
        for token in reversed(generated):
            tail = (self._index.tokenizer.token_bytes(token) or b"") + tail
            if len(tail) >= self._longest:
                break
        for length in range(1, min(len(tail) + 1, self._longest)):
            if (ids := self._completing(tail[-length:])) is not None:
                banned[ids] = True
        return banned

    def _find_completing(self, start: bytes) -> NDArray[np.int64] | None:
        first = bisect_left(self._words, start + b"\0")
        words = self._words[first : bisect_left(self._words, start + b"\xff", first)]
        each = [self._index.starting_with(word[len(start) :]) for word in words]
        return np.unique(np.concatenate(each)) if each else None


class ReasoningBudget:
    """Forces the marker that closes a thought, if it is still open after so many tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        is_open: bool,
        budget: int,
        vocab_size: int,
    ) -> None:
        self._tokenizer, self._is_open, self._vocab_size = tokenizer, is_open, vocab_size
        opening, closing = tokenizer.spec.reply_format.thought
        self._closing = encode_after(tokenizer, prompt, closing)
        self._budget = max(budget, 0 if is_open else len(tokenizer.encode_plain(opening)))

    def __call__(self, generated: Sequence[int]) -> Mask | None:
        starts = range(self._budget, self._budget + LONGEST_CHARACTER)
        if not starts.start <= len(generated) < starts.stop + len(self._closing):
            return None
        # The marker may not come between the bytes of one character.
        texts = ((start, self._tokenizer.decode(generated[:start])) for start in starts)
        start, text = next((one for one in texts if not one[1].endswith(REPLACEMENT)), (0, ""))
        if start < self._budget or not start <= len(generated) < start + len(self._closing):
            return None
        reply_format = self._tokenizer.spec.reply_format
        reader = ReplyReader(reply_format, {}, has_thought=True, is_thinking=self._is_open)
        reader.push(text)
        if not reader.is_thinking:
            return None
        return all_but([self._closing[len(generated) - start]], self._vocab_size)
