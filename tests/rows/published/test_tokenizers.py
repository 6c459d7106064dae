"""Qwen's real vocabulary against tiktoken, and the real settings files of the other families."""

import os
import random
import shutil
import unicodedata
from pathlib import Path

import pytest
import tiktoken
from tiktoken.load import load_tiktoken_bpe

from polyrail.errors import ModelError
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.legacy_tokenizers import QWEN_SPECIAL, QWEN_WORD, write_pieces
from tests.text.streaming import run

TEXTS = [
    "Why is the sky blue? I'LL say it's 1234567.89, or ½.",
    "蒙古国的首都是乌兰巴托。冰岛的首都是雷克雅未克。鲸鱼 🐳 𠮷 👩‍👩‍👧",
    "def f(x):\r\n\treturn  x ** 2   \n\n\n    # cafe\u0301 ",
    "Привет, мир! مرحبا नमस्ते こんにちは 안녕하세요 \x00\u00a0\u3000",
    "<|im_start|>user\nHi<|im_end|><|extra_204|><|extra_205|><|endoftext|>",
]
HELLO = [{"role": "user", "content": "你好"}]


@pytest.fixture(scope="module")
def published():
    return Path(os.environ["POLYRAIL_PUBLISHED"])


@pytest.fixture(scope="module")
def qwen(published):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = load_tiktoken_bpe(str(published / "qwen-7b/qwen.tiktoken"))
    special = {text: id_ for id_, text in enumerate(QWEN_SPECIAL, 151643)}
    raw = tiktoken.Encoding(
        "qwen", pat_str=QWEN_WORD, mergeable_ranks=ranks, special_tokens=special
    )
    return Tokenizer.load(published / "qwen-7b"), raw


def copy_settings(source, folder):
    for path in source.glob("*config.json"):
        shutil.copyfile(path, folder / path.name)


def test_qwen_gives_the_ids_of_tiktoken(qwen):
    ours, raw = qwen
    letters, chance = "".join(TEXTS), random.Random(0)
    for text in TEXTS + ["".join(chance.choices(letters, k=60)) for _ in range(300)]:
        expected = raw.encode(unicodedata.normalize("NFC", text), allowed_special="all")
        assert ours.encode(text).ids == expected
        assert run(ours, expected).text == raw.decode([id_ for id_ in expected if id_ < 151643])


def test_qwen_spells_every_id_of_its_embedding(qwen):
    ours, raw = qwen
    expected = [*map(raw.decode_single_token_bytes, range(151643)), *[None] * 293]
    assert [ours.token_bytes(token) for token in range(151936)] == expected


def test_qwen_chats_once_its_config_says_so(qwen, published, tmp_path):
    assert not qwen[0].has_chat_template
    copy_settings(published / "qwen-7b", tmp_path)
    shutil.copyfile(published / "qwen-7b/qwen.tiktoken", tmp_path / "qwen.tiktoken")
    edit_json(tmp_path / "generation_config.json", chat_format="chatml")
    ours = Tokenizer.load(tmp_path)
    text = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n你好<|im_end|>\n<|im_start|>assistant\n"
    )
    assert ours.encode_chat(HELLO).ids == qwen[1].encode(text, allowed_special="all")
    assert ours.stop_token_ids == {151643, 151644, 151645}


def test_qwen_less_its_last_line_is_refused(published, tmp_path):
    copy_settings(published / "qwen-7b", tmp_path)
    lines = (published / "qwen-7b/qwen.tiktoken").read_bytes().splitlines(keepends=True)
    (tmp_path / "qwen.tiktoken").write_bytes(b"".join(lines[:-1]))
    with pytest.raises(ModelError, match="truncated"):
        Tokenizer.load(tmp_path)


def test_the_settings_of_baichuan2_choose_its_format(published, tmp_path):
    copy_settings(published / "baichuan2-13b-chat", tmp_path)
    raw = write_pieces(tmp_path / "tokenizer.model", add_dummy_prefix=False)
    assert Tokenizer.load(tmp_path).encode_chat(HELLO).ids == [195, *raw.encode("你好"), 196]


def test_the_settings_of_chatglm3_choose_its_format(published, tmp_path):
    copy_settings(published / "chatglm3-6b", tmp_path)
    raw = write_pieces(tmp_path / "tokenizer.model")
    # The published ids, moved from the real vocabulary's end to this one's.
    gmask, sop, user, assistant = (id_ - 64789 + len(raw) for id_ in (64790, 64792, 64795, 64796))
    expected = [gmask, sop, user, *raw.encode("\n"), *raw.encode("你好"), assistant]
    assert Tokenizer.load(tmp_path).encode_chat(HELLO).ids == expected
