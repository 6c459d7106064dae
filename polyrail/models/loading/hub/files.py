"""Which of a model's files the engine needs."""

from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from polyrail.errors import ModelError
from polyrail.models.checkpoints.weight_files import entry_file, weight_files
from polyrail.models.files import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIGS,
    ENCODING_CONFIG,
    MODELOPT_CONFIG,
    MODULES,
    POOLING_CONFIGS,
    PROCESSOR_CONFIGS,
    PROMPTS_CONFIG,
    QUANTIZATION_CONFIGS,
)
from polyrail.models.gguf.names import models_among

VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "*.tiktoken",
)
NESTED_FILES = ("additional_chat_templates/*.jinja", POOLING_CONFIGS)
"""The small files that have folders of their own."""
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
SMALL_FILES = (
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
    MODELOPT_CONFIG,
    "generation_config.json",
    *QUANTIZATION_CONFIGS,
    *PROCESSOR_CONFIGS,
    MODULES,
    ENCODING_CONFIG,
    PROMPTS_CONFIG,
)


def small_files(where: str, names: list[str]) -> list[str]:
    """Picks the tokenizer and config files from a model's file `names`, with the config last."""
    config = next((config for config in CONFIGS if config in names), None)
    if config is None:
        raise no_config(where, names)
    return [*matching(names, SMALL_FILES), config]


def nested_files(names: list[str]) -> list[str]:
    """Picks `NESTED_FILES`. No name that it returns can lead out of the model's folder."""
    inside = [name for name in names if len(PureWindowsPath(name).parts) == 2]
    plain = [name for name in inside if not PureWindowsPath(name).anchor]
    return [name for pattern in NESTED_FILES for name in plain if fnmatchcase(name, pattern)]


def holds_only_gguf(names: list[str]) -> bool:
    """A repository of GGUF files may have a config.json too, but has no other weights."""
    return bool(models_among(names)) and entry_file(names) is None


def is_complete(folder: Path) -> bool:
    has_tokenizer = bool(matching(_files_in(folder), VOCABULARIES))
    return has_tokenizer and has_config(folder) and has_weights(folder)


def has_config(folder: Path) -> bool:
    return bool(matching(_files_in(folder), CONFIGS))


def has_weights(folder: Path) -> bool:
    entry = entry_file(_files_in(folder))
    return bool(entry and all((folder / file).is_file() for file in weight_files(folder, entry)))


def _files_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file()]


def matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    at_top = [name for name in names if PureWindowsPath(name).name == name]
    return [name for pattern in patterns for name in at_top if fnmatchcase(name, pattern)]


def no_config(where: str, names: list[str]) -> ModelError:
    """The error for a model whose files, `names`, include no config."""
    if ADAPTER_CONFIG in names:
        return ModelError(
            f"{where} is an adapter and has no {CONFIG}. Give it as lora, with its base model."
        )
    return ModelError(
        f"{where} has no {CONFIG}. Use a whole model as transformers saves it, "
        "with its config, tokenizer and weights."
    )
