"""Each model type's tokenizer, in the files that it is published with, against transformers."""

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoTokenizer

from polyrail.text.tokenizer import Tokenizer
from tests.support import edit_json
from tests.text.legacy_tokenizers import GLM4_WORD, write_pieces, write_ranks
from tests.text.tokenizers_for_tests import (
    assert_loads_as_in_transformers,
    assert_same,
    download_tokenizer,
    train_byte_level,
)

LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
GEMMA_PIECES = {
    "add_dummy_prefix": False,
    "user_defined_symbols": "<start_of_turn>,<end_of_turn>",
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "bos_piece": "<bos>",
    "eos_piece": "<eos>",
}


def describe(folder, model_type, **settings):
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "tokenizer_config.json", **settings)


@pytest.mark.parametrize(
    ("model_type", "declared"),
    [
        ("bart", None),
        ("bloom", "BloomTokenizerFast"),
        ("codegen", "CodeGenTokenizer"),
        ("codegen", None),
        ("glm", "PreTrainedTokenizerFast"),
        ("glm4", "PreTrainedTokenizer"),
        ("glm4", "GPT2Tokenizer"),
        ("gptj", None),
        ("mistral", "LlamaTokenizerFast"),
        ("opt", None),
        ("qwen3", None),
        ("qwen3", "PreTrainedTokenizerFast"),
        ("qwen3_moe", "Qwen2Tokenizer"),
    ],
)
def test_byte_level_model_types(tmp_path, model_type, declared):
    stored = train_byte_level()
    if model_type == "bart":
        stored.add_special_tokens(["<s>", "</s>"])
        ends = [(text, stored.token_to_id(text)) for text in ("</s>", "<s>")]
        stored.post_processor = tokenizers.processors.RobertaProcessing(*ends)
    stored.save(str(tmp_path / "tokenizer.json"))
    describe(tmp_path, model_type, **{"tokenizer_class": declared} if declared else {})
    assert_loads_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "declared"),
    [
        ("llama", "LlamaTokenizer"),
        ("mistral", "LlamaTokenizer"),
        ("mixtral", "LlamaTokenizerFast"),
        ("gemma", "GemmaTokenizer"),
        ("gemma2", None),
        ("gemma3_text", "GemmaTokenizerFast"),
    ],
)
def test_model_types_with_byte_fallback(folder, model_type, declared):
    # A pipeline that no class has, to show whether the class or the file is followed.
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.normalizer = normalizers.Lowercase()
    stored.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    stored.save(str(folder / "tokenizer.json"))
    describe(folder, model_type, tokenizer_class=declared)
    assert_loads_as_in_transformers(folder)


def test_opt_has_only_a_vocabulary_and_merges_and_gets_its_bos(tmp_path):
    stored = train_byte_level()
    stored.model.save(str(tmp_path))
    ends = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    describe(tmp_path, "opt", add_bos_token=True, pad_token="<pad>", **ends)
    assert_loads_as_in_transformers(tmp_path)
    ours = Tokenizer.load(tmp_path)
    assert ours.encode("").ids == [ours.eos_token_id]


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", LLAMA, {}),
        ("llama", LLAMA | {"legacy": True}, {}),
        ("mistral", LLAMA, {}),
        ("gemma", {"tokenizer_class": "GemmaTokenizer"}, GEMMA_PIECES),
    ],
)
def test_a_lone_sentencepiece_model(tmp_path, model_type, settings, options):
    raw = write_pieces(tmp_path / "tokenizer.model", **options)
    describe(tmp_path, model_type, add_bos_token=True, **settings)
    assert_loads_as_in_transformers(tmp_path)
    text = "The sky is blue 你好 🐳"
    assert Tokenizer.load(tmp_path).encode(text).ids == raw.encode(text, add_bos=True)


def test_a_lone_gemma_model_ends_its_turn(tmp_path):
    raw = write_pieces(tmp_path / "tokenizer.model", **GEMMA_PIECES)
    describe(tmp_path, "gemma", chat_template="{{ messages[0].content }}<end_of_turn>")
    assert Tokenizer.load(tmp_path).stop_token_ids == {1, raw.piece_to_id("<end_of_turn>")}


def test_llama_3_with_a_lone_rank_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    raw = write_ranks(tmp_path / "tokenizer.model", GLM4_WORD, ["<|end_of_text|>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end_of_text|>"}
    describe(tmp_path, "llama", **settings)
    assert_loads_as_in_transformers(tmp_path)
    text = "The sky 2024 你好 🐳<|end_of_text|>"
    assert Tokenizer.load(tmp_path).encode(text).ids == raw.encode(text, allowed_special="all")


@pytest.mark.parametrize("name", ["facebook/bart-large-cnn", "google/flan-t5-small"])
def test_real_encoder_decoders(name):
    folder = download_tokenizer(name)
    ours, reference = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert_same(ours, reference)
    for text in "Fill <mask> in <extra_id_0> here", "ﬁne …\u00a0Ⅳ  x ", "It 's so . Is n't it ?":
        assert ours.encode(text).ids == reference.encode(text)


@pytest.mark.parametrize("end", ["<end_of_turn>", "<|eot_id|>"])
def test_the_token_with_which_a_template_closes_a_turn_stops_a_chat(folder, end):
    describe(folder, "gemma", tokenizer_class="GemmaTokenizer", additional_special_tokens=[end])
    assert Tokenizer.load(folder).stop_token_ids == {2}
    (folder / "chat_template.jinja").write_text(f"{{{{ messages[0].content }}}}{end}")
    end_id = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(end)
    assert Tokenizer.load(folder).stop_token_ids == {2, end_id}
