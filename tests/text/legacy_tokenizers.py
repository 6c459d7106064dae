"""Tiny tokenizers, in the files that the families with their own code publish.

Each writer adds to the JSON files that `folder` already has, and returns the raw library's
tokenizer, for ids that owe nothing to the loader. All ids are below `VOCAB_SIZE`.
"""

import base64
import io
from functools import cache
from pathlib import Path

import sentencepiece
import tiktoken

from tests.support import edit_json

VOCAB_SIZE = 640
CORPUS = [
    "The sky is blue, and the sea is blue too.",
    "Why is the sky blue? You are a helpful assistant.",
    "The user and the system ask people about philosophy in Round 12 of 2024.",
    "你好，世界。天空是蓝色的。问：为什么？答：你好呀",  # noqa: RUF001
]
QWEN_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GLM4_WORD = QWEN_WORD.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_SPECIAL += [f"<|extra_{n}|>" for n in range(205)]
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
CHATGLM3_SPECIAL = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *ROLE_TOKENS]
GLM4_SPECIAL = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *ROLE_TOKENS]
BAICHUAN_ROLES = ("<reserved_106>", "<reserved_107>")


@cache
def train_pieces(**options) -> bytes:
    """A BPE model with byte fallback that keeps whitespace. Unknown is 0, BOS 1 and EOS 2."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, **settings | options
    )
    return model.getvalue()


def write_pieces(path: Path, **options) -> sentencepiece.SentencePieceProcessor:
    path.write_bytes(train_pieces(**options))
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def write_ranks(path: Path, pattern: str, special: list[str]) -> tiktoken.Encoding:
    """Each word is built up byte by byte, so some tokens end inside a character."""
    words = ["The", " sky", " is", " blue", "user", "system", "\n\n", "2024", "你好", "世界", "é"]
    prefixes = [word.encode()[:n] for word in words for n in range(2, len(word.encode()) + 1)]
    tokens = [*(bytes([byte]) for byte in range(256)), *dict.fromkeys(prefixes)]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for t, n in ranks.items()))
    ids = {text: id_ for id_, text in enumerate(special, len(ranks))}
    return tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens=ids)


def _declare(folder: Path, module: str, name: str, **settings) -> None:
    code = {"AutoTokenizer": [f"tokenization_{module}.{name}", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, auto_map=code, **settings)


def write_qwen(folder: Path) -> tiktoken.Encoding:
    _declare(folder, "qwen", "QWenTokenizer")
    raw = write_ranks(folder / "qwen.tiktoken", QWEN_WORD, QWEN_SPECIAL)
    edit_json(folder / "generation_config.json", chat_format="chatml", eos_token_id=raw.eot_token)
    return raw


def write_chatglm2(folder: Path) -> sentencepiece.SentencePieceProcessor:
    _declare(folder, "chatglm", "ChatGLMTokenizer", name_or_path="THUDM/chatglm2-6b")
    return write_pieces(folder / "tokenizer.model")


def write_chatglm3(folder: Path) -> sentencepiece.SentencePieceProcessor:
    _declare(folder, "chatglm", "ChatGLMTokenizer", name_or_path="THUDM/chatglm3-6b")
    return write_pieces(folder / "tokenizer.model")


def write_glm4(folder: Path) -> tiktoken.Encoding:
    raw = write_ranks(folder / "tokenizer.model", GLM4_WORD, GLM4_SPECIAL)
    added = {
        raw.encode_single_token(text): {"content": text, "special": True} for text in GLM4_SPECIAL
    }
    _declare(folder, "chatglm", "ChatGLM4Tokenizer", added_tokens_decoder=added)
    return raw


def write_baichuan(folder: Path) -> sentencepiece.SentencePieceProcessor:
    """Either generation's: they differ only in their pieces."""
    _declare(folder, "baichuan", "BaichuanTokenizer", add_bos_token=False, add_eos_token=False)
    raw = write_pieces(
        folder / "tokenizer.model",
        add_dummy_prefix=False,
        user_defined_symbols=",".join(BAICHUAN_ROLES),
    )
    user, assistant = map(raw.piece_to_id, BAICHUAN_ROLES)
    assert user != assistant
    ids = {"user_token_id": user, "assistant_token_id": assistant, "eos_token_id": 2}
    edit_json(folder / "generation_config.json", **ids)
    return raw


WRITERS = {
    "qwen": write_qwen,
    "chatglm2": write_chatglm2,
    "chatglm3": write_chatglm3,
    "glm4": write_glm4,
    "baichuan": write_baichuan,
}
