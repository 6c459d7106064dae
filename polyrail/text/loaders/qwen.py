"""Qwen v1: a tiktoken vocabulary and ChatML."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from polyrail.models.files import blaming, config_path
from polyrail.text.files import read_config, read_optional
from polyrail.text.messages import Message
from polyrail.text.scheme import Encoded, TokenizerScheme
from polyrail.text.turns import Turn, is_continued, read_turns
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.ranks import TiktokenVocabulary, word_pattern

PUBLISHED_RANKS = 151_643
EOS, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
EXTRA_TOKENS = 205
DEFAULT_SYSTEM = Turn("system", "You are a helpful assistant.", "")


def load(path: Path) -> TokenizerScheme:
    folder = path.parent
    with blaming(config_path(folder)):
        full_size = read_config(folder).get("vocab_size", 0) > PUBLISHED_RANKS
    ranks = TiktokenVocabulary(
        path, word_pattern(r"\p{N}"), PUBLISHED_RANKS if full_size else 0, nfc=True
    )
    names = [EOS, START, END, *(f"<|extra_{n}|>" for n in range(EXTRA_TOKENS))]
    special = dict(zip(names, count(ranks.size)))
    is_base = read_optional(folder / "generation_config.json").get("chat_format") == "raw"
    return TokenizerScheme(
        WithAddedTokens(ranks, special, folder),
        eos=special[EOS],
        turn_ends=[special[START], special[END]],
        chat=None if is_base else ChatML(ranks, special[START], special[END]),
        named_tokens={"eos_token": EOS},
    )


class ChatML:
    def __init__(self, ranks: TiktokenVocabulary, start: int, end: int) -> None:
        self._encode, self._start, self._end = ranks.encode, start, end

    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> Encoded:
        turns = read_turns(messages, options)
        if turns[0].role != "system":
            turns.insert(0, DEFAULT_SYSTEM)
        if not is_continued(turns):
            turns.append(Turn("assistant", "", ""))
        newline = self._encode("\n")
        ids: list[int] = []
        for turn in turns:
            if ids:
                ids += [self._end, *newline]
            ids += [self._start, *self._encode(turn.role), *newline, *self._encode(turn.text)]
        return Encoded(ids)
