"""Baichuan and Baichuan2: SentencePiece, and one id before each turn."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyrail.errors import ModelError
from polyrail.text.files import read_optional
from polyrail.text.messages import Message
from polyrail.text.scheme import Encoded, TokenizerScheme
from polyrail.text.turns import is_continued, read_turns
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.pieces import Pieces


def load(path: Path) -> TokenizerScheme:
    folder = path.parent
    pieces = Pieces(path)
    settings = read_optional(folder / "tokenizer_config.json")
    vocabulary = WithAddedTokens(pieces, pieces.special, folder)
    return TokenizerScheme(
        vocabulary,
        before=vocabulary.encode("<s>") if settings.get("add_bos_token") else (),
        after=[pieces.eos] if settings.get("add_eos_token") else (),
        eos=pieces.eos,
        chat=_chat(pieces, folder / "generation_config.json"),
        named_tokens={"bos_token": "<s>", "eos_token": "</s>"},
    )


def _chat(pieces: Pieces, path: Path) -> "RoleIds | None":
    generation = read_optional(path)
    user, assistant = generation.get("user_token_id"), generation.get("assistant_token_id")
    if user is None:  # A base model.
        return None
    if not (isinstance(user, int) and isinstance(assistant, int)):
        raise ModelError(
            f"{path}: user_token_id and assistant_token_id must be integers, and are {user!r} and "
            f"{assistant!r}. The published models have 195 and 196."
        )
    return RoleIds(pieces, user, assistant)


class RoleIds:
    def __init__(self, pieces: Pieces, user: int, assistant: int) -> None:
        self._encode = pieces.encode
        self._openers = {"system": [], "user": [user], "assistant": [assistant]}

    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> Encoded:
        turns = read_turns(messages, options)
        ids: list[int] = []
        for turn in turns:
            ids += self._openers[turn.role] + self._encode(turn.text)
        return Encoded(ids if is_continued(turns) else ids + self._openers["assistant"])
