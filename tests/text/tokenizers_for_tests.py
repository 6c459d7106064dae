"""Tokenizer folders for tests: real and small ones, and their comparison with transformers."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download, model_info
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from polyrail.text.tokenizer import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TOKENIZER_FILES = [
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

WORDS = ["The", "sky", "is", "blue", "Why", "the", "sea", "and", "user", "assistant", "system"]
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ': ' + message.content + eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


TEXTS = [
    "",
    "The sky is blue",
    " The  sky\n\n\tis blue ",
    "a  12 x\n\n1 ½ 2024 I'LL (say) it's",
    "鲸鱼 🐳 cafe\u0301",
    "<s>The</s>sky <unk> is<|endoftext|>blue<|im_end|>",
    "The <tool> sky<end> is <pad>blue",
]


def assert_same(ours, reference):
    assert ours.eos_token_id == reference.eos_token_id
    for text in TEXTS:
        ids = reference.encode(text)
        assert ours.encode(text).ids == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def assert_loads_as_in_transformers(folder):
    assert_same(Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder))


@cache
def download_tokenizer(name: str) -> Path:
    # File by file, since a snapshot needs a listing that not every mirror has.
    offered = {file.rfilename for file in model_info(name).siblings}
    paths = [hf_hub_download(name, file) for file in TOKENIZER_FILES if file in offered]
    return Path(paths[0]).parent


def write_sentencepiece_style(folder: Path) -> None:
    """Metaspace, byte fallback and an added BOS, in under 400 ids. BOS is 1 and EOS is 2."""
    special = ["<unk>", "<s>", "</s>"]
    letters = "▁abcdefghijklmnopqrstuvwxyzTW.,:?"
    # Each word is built up letter by letter from its leading space.
    merges = dict.fromkeys(
        ("▁" + word[:length], word[length]) for word in WORDS for length in range(len(word))
    )
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    pieces += [start + letter for start, letter in merges]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}

    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, list(merges), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def train_byte_level():
    """Its merges cross word boundaries, so each way to split words gives other ids."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS[:5], trainer)
    return tokenizer
