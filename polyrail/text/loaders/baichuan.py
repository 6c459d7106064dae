"""Baichuan and Baichuan2: SentencePiece, and a chat format with a role token before each turn."""

from pathlib import Path

from polyrail.errors import ModelError
from polyrail.text.builtin_chat import text_messages
from polyrail.text.files import read_optional
from polyrail.text.messages import Message
from polyrail.text.spec import ChatFormat, ChatOptions, Encoded, TokenizerSpec
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.sentencepiece import SentencePieceVocabulary


def load(path: Path) -> TokenizerSpec:
    folder = path.parent
    base = SentencePieceVocabulary(path)
    settings = read_optional(folder / "tokenizer_config.json")
    vocabulary = WithAddedTokens(base, base.special, folder)
    return TokenizerSpec(
        vocabulary,
        prefix_ids=vocabulary.encode("<s>") if settings.get("add_bos_token") else (),
        suffix_ids=[base.eos] if settings.get("add_eos_token") else (),
        eos_token_id=base.eos,
        chat_format=_chat_format(base, folder / "generation_config.json"),
        special_tokens_map={"bos_token": "<s>", "eos_token": "</s>"},
    )


def _chat_format(base: SentencePieceVocabulary, path: Path) -> ChatFormat | None:
    generation = read_optional(path)
    user, assistant = generation.get("user_token_id"), generation.get("assistant_token_id")
    if user is None:  # A base model.
        return None
    if not (isinstance(user, int) and isinstance(assistant, int)):
        raise ModelError(
            f"{path}: user_token_id and assistant_token_id must be integers, and are {user!r} and "
            f"{assistant!r}. The published models have 195 and 196."
        )
    role_ids = {"system": [], "user": [user], "assistant": [assistant]}

    def encode(messages: list[Message], options: ChatOptions) -> Encoded:
        turns = text_messages(messages, options)
        ids: list[int] = []
        for turn in turns:
            ids += role_ids[turn.role]
            for token in base.encode(turn.text):  # The role tokens are pieces that text can spell.
                ids += base.spelt_out(token) if token in (user, assistant) else [token]
        return Encoded([*ids, assistant] if options.starts_turn else ids)

    return encode
