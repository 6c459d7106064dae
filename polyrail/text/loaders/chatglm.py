"""ChatGLM2, ChatGLM3 and glm-4-9b-chat, which share a `model_type` and a file name."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path

from polyrail.models.files import blaming, config_path, read_bytes
from polyrail.text.builtin_chat import text_messages
from polyrail.text.files import read_config, read_optional
from polyrail.text.messages import Message
from polyrail.text.replies.written import WRITTEN_FORMATS
from polyrail.text.spec import (
    ChatFormat,
    ChatOptions,
    Encoded,
    ReplyHeader,
    TokenizerSpec,
    Vocabulary,
)
from polyrail.text.tools_as_text import tools_as_text
from polyrail.text.vocabularies.added import WithAddedTokens
from polyrail.text.vocabularies.sentencepiece import SentencePieceVocabulary
from polyrail.text.vocabularies.tiktoken import TiktokenVocabulary, is_tiktoken_file, word_pattern

ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "observation")}
MASKS = ("[MASK]", "[gMASK]", "[sMASK]")
MEDIA = ("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>")
GLM4_VOCAB_SIZE = 151_329
# These also occur inside ordinary words, so "sop" is special only after "[gMASK]", "eop" never.
BARE_TOKENS = {"sop": r"(?<=\[gMASK\])sop", "eop": "(?!)"}
METADATA = r" *[\w/-]{0,64} *"
"""ChatGLM3's first line is metadata if it is empty or a tool's name, and otherwise content."""


def load(path: Path) -> TokenizerSpec:
    if is_tiktoken_file(path):
        return _glm4(path)
    return _chatglm2(path) if _is_chatglm2(path.parent) else _chatglm3(path)


def _is_chatglm2(folder: Path) -> bool:
    """No config key distinguishes ChatGLM2 from ChatGLM3. The most reliable hints come first."""
    if (code := folder / "tokenization_chatglm.py").exists():
        return b"<|user|>" not in read_bytes(code)
    config = read_config(folder)
    settings = read_optional(folder / "tokenizer_config.json")
    if "<|user|>" in str(settings):
        return False
    names = f"{settings.get('name_or_path')} {config.get('_name_or_path')}".lower()
    if named := re.search(r"(?:chatglm|codegeex)([23])", names):
        return named[1] == "2"
    return config.get("seq_length") == 32768 and config.get("rope_ratio", 1) in (1, 16)


def _chatglm2(path: Path) -> TokenizerSpec:
    base = SentencePieceVocabulary(path)
    special = dict(zip([*MASKS, *BARE_TOKENS], count(base.size)))
    prefix_ids = [special["[gMASK]"], special["sop"]]

    def encode_chat(messages: list[Message], options: ChatOptions) -> Encoded:
        """One text of numbered questions and answers, in which a system message is a paragraph."""
        turns = text_messages(messages, options)
        rounds = count(1)
        paragraphs = []
        for role, text, _ in turns:
            if role == "user":
                paragraphs += [f"[Round {next(rounds)}]", f"问：{text}"]  # noqa: RUF001
            else:
                paragraphs.append(f"答：{text}" if role == "assistant" else text)  # noqa: RUF001
        if options.starts_turn:
            paragraphs.append("答：")  # noqa: RUF001
        return Encoded(prefix_ids + base.encode("\n\n".join(paragraphs)))

    return TokenizerSpec(
        WithAddedTokens(base, base.special | special, path.parent, BARE_TOKENS),
        prefix_ids=prefix_ids,
        eos_token_id=base.eos,
        chat_format=encode_chat,
        special_tokens_map={"eos_token": "</s>"},
    )


def _chatglm3(path: Path) -> TokenizerSpec:
    base = SentencePieceVocabulary(path)
    special = dict(zip([*MASKS, *BARE_TOKENS, *ROLE_TOKENS.values()], count(base.size)))
    prefix_ids = [special["[gMASK]"], special["sop"]]
    # SentencePiece puts a space before the text.
    header, undecided = re.compile(rf"({METADATA}\n)? ?"), re.compile(rf"{METADATA}\n?")
    return TokenizerSpec(
        WithAddedTokens(base, base.special | special, path.parent, BARE_TOKENS),
        prefix_ids=prefix_ids,
        eos_token_id=base.eos,
        end_of_turn_ids=[special["<|user|>"], special["<|observation|>"]],
        chat_format=_role_format(base, prefix_ids, special),
        reply_format=WRITTEN_FORMATS["chatglm3"],
        tool_format="chatglm3",
        reply_header=ReplyHeader(special["<|assistant|>"], header, undecided),
        special_tokens_map={"eos_token": "</s>"},
        reads_stored_template=False,  # That template gives other ids than training used.
    )


def _glm4(path: Path) -> TokenizerSpec:
    with blaming(config_path(path.parent)):
        full_size = read_config(path.parent).get("padded_vocab_size", 0) > GLM4_VOCAB_SIZE
    at_least = GLM4_VOCAB_SIZE if full_size else 0
    base = TiktokenVocabulary(path, word_pattern(r"\p{N}{1,3}"), at_least)
    names = ["<|endoftext|>", *MASKS, "<sop>", "<eop>", *ROLE_TOKENS.values(), *MEDIA]
    special = dict(zip(names, count(base.size)))
    prefix_ids = [special["[gMASK]"], special["<sop>"]]
    return TokenizerSpec(
        WithAddedTokens(base, special, path.parent),
        prefix_ids=prefix_ids,
        eos_token_id=special["<|endoftext|>"],
        end_of_turn_ids=[special["<|user|>"], special["<|observation|>"]],
        chat_format=_role_format(base, prefix_ids, special),
        reply_format=WRITTEN_FORMATS["glm4"],
        tool_format="glm4",
        reply_header=ReplyHeader(special["<|assistant|>"], re.compile(r"\n?"), re.compile("")),
        special_tokens_map={"eos_token": "<|endoftext|>"},
        reads_stored_template=False,  # That template drops empty messages.
    )


def _role_format(base: Vocabulary, prefix_ids: list[int], special: dict[str, int]) -> ChatFormat:
    """Each message is a role token, a line of metadata that is usually empty, and the text."""

    def encode(messages: list[Message], options: ChatOptions) -> Encoded:
        as_text = tools_as_text(options.reply_format)
        messages = as_text.with_calls(messages)
        if options.tools:
            messages = as_text.with_tools(messages, options.tools)
        turns = text_messages(messages, replace(options, tools=()), ROLE_TOKENS)
        ids = list(prefix_ids)
        for role, text, metadata in turns:
            ids += [special[ROLE_TOKENS[role]], *base.encode(f"{metadata}\n"), *base.encode(text)]
        return Encoded([*ids, special["<|assistant|>"]] if options.starts_turn else ids)

    return encode
