"""Qwen v1: a tiktoken vocabulary and ChatML."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from polyrail.models.files import blaming, config_path
from polyrail.text.builtin_chat import TextMessage, continues_final_message, text_messages
from polyrail.text.files import read_config, read_optional
from polyrail.text.messages import Message
from polyrail.text.spec import Encoded, TokenizerSpec
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.tiktoken import TiktokenVocabulary, word_pattern

PUBLISHED_VOCAB_SIZE = 151_643
EOS, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
EXTRA_TOKENS = 205
DEFAULT_SYSTEM = TextMessage("system", "You are a helpful assistant.", "")


def load(path: Path) -> TokenizerSpec:
    folder = path.parent
    with blaming(config_path(folder)):
        full_size = read_config(folder).get("vocab_size", 0) > PUBLISHED_VOCAB_SIZE
    base = TiktokenVocabulary(
        path, word_pattern(r"\p{N}"), PUBLISHED_VOCAB_SIZE if full_size else 0, nfc=True
    )
    names = [EOS, START, END, *(f"<|extra_{n}|>" for n in range(EXTRA_TOKENS))]
    special = dict(zip(names, count(base.size)))
    is_base = read_optional(folder / "generation_config.json").get("chat_format") == "raw"
    return TokenizerSpec(
        WithAddedTokens(base, special, folder),
        eos_token_id=special[EOS],
        end_of_turn_ids=[special[START], special[END]],
        chat_format=None if is_base else ChatMLFormat(base, special[START], special[END]),
        special_tokens_map={"eos_token": EOS},
    )


class ChatMLFormat:
    def __init__(self, base: TiktokenVocabulary, start: int, end: int) -> None:
        self._encode, self._start, self._end = base.encode, start, end

    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> Encoded:
        turns = text_messages(messages, options)
        if turns[0].role != "system":
            turns.insert(0, DEFAULT_SYSTEM)
        if not continues_final_message(turns):
            turns.append(TextMessage("assistant", "", ""))
        newline = self._encode("\n")
        ids: list[int] = []
        for turn in turns:
            if ids:
                ids += [self._end, *newline]
            ids += [self._start, *self._encode(turn.role), *newline, *self._encode(turn.text)]
        return Encoded(ids)
