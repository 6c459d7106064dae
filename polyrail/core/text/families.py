"""What a tokenizer class implies beyond its files.

For these classes transformers takes only the vocabulary, the merges and the post-processor from
`tokenizer.json`, and splits text its own way. Ids would differ if the file were followed instead.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from polyrail.core.text.spelling import is_byte_level

QWEN2_WORD = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def apply_family(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], model_config: Mapping[str, Any]
) -> dict[str, str]:
    """Sets `backend` up as its class would, and returns that class's default special tokens."""
    if not isinstance(backend.model, models.BPE):
        return {}
    # A class is heeded only if it suits the vocabulary: many checkpoints name the wrong one.
    match _class_name(settings, model_config), is_byte_level(backend):
        case "GPT2Tokenizer", True:
            return _gpt2(backend, settings)
        case "Qwen2Tokenizer", True:
            return _qwen2(backend, settings)
        case "LlamaTokenizer", False:
            return _llama(backend, settings)
    return {}


def _class_name(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    model_type = model_config.get("model_type")
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    implied = "GPT2Tokenizer" if model_type == "gpt2" else ""
    return str(declared or implied).removesuffix("Fast")


def _gpt2(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


def _qwen2(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORD), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False
    )
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")


def _llama(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        prepend = "never"
    else:
        prepend = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    backend.decoder = decoders.Sequence(steps)
    return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
