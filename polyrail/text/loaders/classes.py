"""Applies the settings that transformers' tokenizer classes hard-code.

For these classes transformers takes only the vocabulary, the merges and the post-processor from
`tokenizer.json`, and splits text its own way. Ids would differ if the file were followed instead.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from polyrail.errors import ModelError, suggest
from polyrail.text.spec import Language, TokenizerSpec
from polyrail.text.vocabularies.huggingface import is_byte_level
from polyrail.text.vocabularies.tiktoken import word_pattern

DEFAULT_CLASSES = {
    "GPT2Tokenizer": ("codegen", "gpt2", "gptj", "opt"),
    "GemmaTokenizer": ("gemma", "gemma2", "gemma3", "gemma3_text"),
    "MBartTokenizer": ("mbart",),
    "Qwen2Tokenizer": ("qwen3", "qwen3_moe"),
    "RobertaTokenizer": ("bart",),
    "T5Tokenizer": ("t5",),
}
"""For each class, the model types that use it when their checkpoint names no class."""
FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", "glm": "", "glm4": "", "mistral": "", "mixtral": ""}
"""These override the checkpoint's class. With "", `tokenizer.json` is used unchanged."""
COVERED_TYPES = {"bloom", "llama", *FORCED_CLASSES}.union(*DEFAULT_CLASSES.values())
"""The model types whose choice of a class is known here, without importing transformers."""
LANGUAGE_CODE = re.compile(r"[a-z]{2}_[A-Z]{2}")
FAIRSEQ_TOKENS = {
    "bos_token": "<s>",
    "cls_token": "<s>",
    "eos_token": "</s>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "mask_token": "<mask>",
}


def apply_class(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], model_config: Mapping[str, Any]
) -> dict[str, str]:
    """Sets `backend` up as its class would, and returns that class's default special tokens."""
    add_prefix_space = bool(settings.get("add_prefix_space"))
    # A class is applied only if it suits the vocabulary: many checkpoints name the wrong one.
    match class_name(settings, model_config), backend.model, is_byte_level(backend):
        case "GPT2Tokenizer" | "CodeGenTokenizer", models.BPE(), True:
            return _gpt2(backend, add_prefix_space)
        case "RobertaTokenizer" | "BartTokenizer", models.BPE(), True:
            return _gpt2(backend, add_prefix_space) | FAIRSEQ_TOKENS
        case "Qwen2Tokenizer", models.BPE(), True:
            return _qwen2(backend, add_prefix_space)
        case "LlamaTokenizer", models.BPE(), False:
            return _llama(backend, settings)
        case "GemmaTokenizer", models.BPE(), False:
            return _gemma(backend)
        case "T5Tokenizer", models.Unigram(), False:
            return _t5(backend)
        case "MBartTokenizer", models.Unigram(), False:
            return _mbart(backend, "▁", [pre_tokenizers.WhitespaceSplit()])
        case "MBart50Tokenizer", models.Unigram(), False:
            return _mbart(backend, " ", [])
    return {}


def is_left_to_transformers(model_config: Mapping[str, Any]) -> bool:
    """For its other types transformers may overrule the checkpoint's class, by rules that grow."""
    if (
        not isinstance(model_type := model_config.get("model_type"), str)
        or model_type in COVERED_TYPES
    ):
        return False
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    return model_type in TOKENIZER_MAPPING_NAMES


def class_name(settings: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    model_type = str(model_config.get("model_type"))
    if model_type in FORCED_CLASSES:
        return FORCED_CLASSES[model_type]
    declared = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    implied = next((name for name, types in DEFAULT_CLASSES.items() if model_type in types), "")
    return str(declared or implied).removesuffix("Fast")


def with_languages(
    spec: TokenizerSpec, backend: tokenizers.Tokenizer, name: str, settings: Mapping[str, Any]
) -> TokenizerSpec:
    """The classes of mBART and mBART-50 add a language code to the source text."""
    codes = _language_codes(backend) if name in ("MBartTokenizer", "MBart50Tokenizer") else {}
    if not codes:
        return spec
    end = [] if spec.eos_token_id is None else [spec.eos_token_id]
    code_first = name == "MBart50Tokenizer"
    languages = {
        code: Language(id_, [id_], end) if code_first else Language(id_, [], [*end, id_])
        for code, id_ in sorted(codes.items())
    }
    default = str(settings.get("src_lang") or "en_XX")
    if default not in languages:
        raise ModelError(
            f"The vocabulary has no code for the source language {default!r}. "
            f"Set src_lang in tokenizer_config.json. {suggest(default, languages)}"
        )
    _, prefix_ids, suffix_ids = languages[default]
    return replace(spec, prefix_ids=prefix_ids, suffix_ids=suffix_ids, languages=languages)


def _language_codes(backend: tokenizers.Tokenizer) -> dict[str, int]:
    """Read from the vocabulary, so that a language which a fine-tune has added counts too."""
    return {text: id_ for text, id_ in backend.get_vocab().items() if LANGUAGE_CODE.fullmatch(text)}


def _gpt2(backend: tokenizers.Tokenizer, add_prefix_space: bool) -> dict[str, str]:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


def _qwen2(backend: tokenizers.Tokenizer, add_prefix_space: bool) -> dict[str, str]:
    words = pre_tokenizers.Split(tokenizers.Regex(word_pattern(r"\p{N}")), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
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


def _gemma(backend: tokenizers.Tokenizer) -> dict[str, str]:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = None
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}


def _character_maps(backend: tokenizers.Tokenizer) -> list[Any]:
    """Return SentencePiece's own normalisers, without the steps that a conversion has added."""
    stored: Any = backend.normalizer
    is_sequence = isinstance(stored, normalizers.Sequence)
    steps = list(stored) if is_sequence else [stored]
    return [step for step in steps if isinstance(step, normalizers.Precompiled)]


def _mbart(backend: tokenizers.Tokenizer, many_spaces: str, splits: list[Any]) -> dict[str, str]:
    squeeze = normalizers.Replace(tokenizers.Regex(" {2,}"), many_spaces)
    backend.normalizer = normalizers.Sequence(
        [*_character_maps(backend), normalizers.Strip(left=False), squeeze]
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(list(_language_codes(backend)))
    return dict(FAIRSEQ_TOKENS)


def _t5(backend: tokenizers.Tokenizer) -> dict[str, str]:
    backend.normalizer = next(iter(_character_maps(backend)), None)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    return {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
