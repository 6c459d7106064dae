"""For many newer model types, transformers ignores the class that the checkpoint names."""

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import polyrail
from polyrail.models.families import FAMILIES
from polyrail.models.multimodal import WRAPPERS
from tests.support import edit_json

TEXT = "नमस्ते दुनिया สวัสดีครับ def f():\n    return 1234567;\n\n  (x).foo I'M"
WITH_LOADERS_OF_THEIR_OWN = {"baichuan", "chatglm", "qwen", "unified_transformer", "unimo"}
NOT_BYTE_LEVEL = {
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gemma4",
    "gemma4_text",
    "mbart",
    "t5",
}
TYPES = {*FAMILIES, *WRAPPERS, "granite", "minimax_m2", "olmo2"}


@pytest.fixture(scope="module")
def trained():
    """Its words end where those of neither class below do."""
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\s+|\S+"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@pytest.mark.parametrize("model_type", sorted(TYPES - WITH_LOADERS_OF_THEIR_OWN - NOT_BYTE_LEVEL))
def test_the_ids_are_transformers(trained, tmp_path, model_type):
    from transformers import AutoTokenizer

    trained.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", model_type=model_type)
    for declared in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
        expected = AutoTokenizer.from_pretrained(tmp_path).encode(TEXT, add_special_tokens=False)
        assert polyrail.Tokenizer.load(tmp_path).spec.vocabulary.encode(TEXT) == expected, declared
