"""Qwen v1: a tiktoken vocabulary and ChatML."""

from itertools import count
from pathlib import Path

from polyrail.models.files import blaming, config_path
from polyrail.text.builtin_chat import TextMessage, text_messages
from polyrail.text.files import read_config, read_optional
from polyrail.text.messages import Message
from polyrail.text.spec import ChatOptions, Encoded, TokenizerSpec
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
    at_least = PUBLISHED_VOCAB_SIZE if full_size else 0
    base = TiktokenVocabulary(path, word_pattern(r"\p{N}"), at_least, nfc=True)
    names = [EOS, START, END, *(f"<|extra_{n}|>" for n in range(EXTRA_TOKENS))]
    special = dict(zip(names, count(base.size)))
    is_base = read_optional(folder / "generation_config.json").get("chat_format") == "raw"

    def encode_chatml(messages: list[Message], options: ChatOptions) -> Encoded:
        turns = text_messages(messages, options)
        if turns[0].role != "system":
            turns.insert(0, DEFAULT_SYSTEM)
        if options.starts_turn:
            turns.append(TextMessage("assistant", "", ""))
        newline = base.encode("\n")
        ids: list[int] = []
        for turn in turns:
            if ids:
                ids += [special[END], *newline]
            ids += [special[START], *base.encode(turn.role), *newline, *base.encode(turn.text)]
        return Encoded(ids)

    return TokenizerSpec(
        WithAddedTokens(base, special, folder),
        eos_token_id=special[EOS],
        end_of_turn_ids=[special[START], special[END]],
        chat_format=None if is_base else encode_chatml,
        special_tokens_map={"eos_token": EOS},
    )
