"""Tokenizer folders for tests: two real ones, and a small one in the manner of Llama 2."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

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


@cache
def download_tokenizer(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=TOKENIZER_FILES))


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

    tokenizer = Tokenizer(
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
