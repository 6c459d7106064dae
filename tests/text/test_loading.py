import codecs
import socket
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from polyrail.errors import ModelError
from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.tokenizers_for_tests import (
    TEXTS,
    assert_loads_as_in_transformers,
    assert_same,
    train_byte_level,
)


def add_byte_order_marks(folder):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def test_ids_and_text_equal_those_of_transformers(pair):
    assert_same(*pair)


@pytest.mark.parametrize(
    "settings",
    [
        {"add_bos_token": False, "add_eos_token": True},
        {"legacy": True},
        {"add_prefix_space": False},
        {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": False},
        {"eos_token": {"__type": "AddedToken", "content": "<end>", "special": True}},
        {"eos_token": None},
        {"pad_token": "<pad>", "additional_special_tokens": ["<tool>", "<end>"]},
        {"extra_special_tokens": {"tool_token": "<tool>"}},
        {
            "added_tokens_decoder": {
                "0": {"content": "<unk>", "special": True},
                "1": {"content": "<s>", "special": True},
                "2": {"content": "</s>", "special": True},
                "401": {"content": "<end>", "special": True, "rstrip": True},
                "400": {"content": "<tool>", "special": False, "lstrip": True},
            }
        },
    ],
    ids=lambda settings: "+".join(settings),
)
def test_settings_act_as_in_transformers(folder, settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    assert_loads_as_in_transformers(folder)


def test_older_settings_files_act_as_in_transformers(folder):
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<end>"}, pad_token="<pad>")
    edit_json(folder / "added_tokens.json", **{"<end>": 401, "<tool>": 400})
    assert_loads_as_in_transformers(folder)


def test_a_llama_2_file_with_a_prepending_normalizer(folder):
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    assert_loads_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("qwen2", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}),
        ("llama", {}),
    ],
)
def test_byte_level_families_split_words_as_in_transformers(tmp_path, model_type, settings):
    train_byte_level().save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type=model_type)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert_loads_as_in_transformers(tmp_path)


def test_a_class_that_does_not_suit_the_vocabulary_is_ignored(folder, pieces):
    edit_json(folder / "config.json", model_type="qwen2")
    assert Tokenizer.load(folder).encode(TEXTS[1]) == pieces.encode(TEXTS[1])


def test_stored_padding_and_truncation_are_off(folder, pieces):
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.enable_padding(length=32)
    stored.enable_truncation(3)
    stored.save(str(folder / "tokenizer.json"))
    assert Tokenizer.load(folder).encode(TEXTS[1]) == pieces.encode(TEXTS[1])


def test_json_files_may_start_with_a_byte_order_mark(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    add_byte_order_marks(folder)
    assert_same(Tokenizer.load(folder), reference)


def test_vocab_and_merges_load_without_network_or_checkpoint_code(tmp_path, monkeypatch):
    train_byte_level().model.save(str(tmp_path))
    settings = tmp_path / "tokenizer_config.json"
    edit_json(settings, tokenizer_class="GPT2Tokenizer", add_bos_token=True, chat_template="Hi")
    reference = AutoTokenizer.from_pretrained(tmp_path)

    edit_json(settings, auto_map={"AutoTokenizer": ["custom.Custom", None]})
    (tmp_path / "custom.py").write_text("raise SystemExit('the checkpoint ran')")
    add_byte_order_marks(tmp_path)
    lookups = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address: lookups.append(address) or [])
    ours = Tokenizer.load(tmp_path)

    assert_same(ours, reference)
    assert ours.has_chat_template
    assert not lookups


def test_tokenizer_json_needs_neither_torch_nor_transformers(folder):
    script = (
        "import pathlib, sys; from polyrail import Tokenizer;"
        "Tokenizer.load(pathlib.Path(sys.argv[1])).encode_chat([{'role': 'user', 'content': 'a'}]);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder]).strip() == b"set()"


def test_a_folder_without_tokenizer_files_gives_none(tmp_path):
    edit_json(tmp_path / "config.json", model_type="gpt2")
    assert Tokenizer.load(tmp_path) is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": {"vo', "cannot be read"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "pointer"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("tokenizer_config.json", b'{"eos_token": {"lstrip": true}}', "content"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "cannot be read"),
        ("special_tokens_map.json", b"", "empty"),
        ("chat_template.jinja", b"\xff\xfe", "cannot be read"),
    ],
)
def test_a_broken_file_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"tokenizer_config.json": "{}"}, "no tokenizer.json"),
        ({"vocab.json": "{}"}, "merges.txt"),
        ({"vocab.json": "{", "merges.txt": ""}, "vocab.json is not valid JSON"),
        ({"tokenizer.model": "not a model"}, "tokenizer.model.*Download"),
    ],
)
def test_an_unusable_set_of_files_is_explained(tmp_path, files, complaint):
    edit_json(tmp_path / "config.json", model_type="llama")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=complaint):
        Tokenizer.load(tmp_path)
