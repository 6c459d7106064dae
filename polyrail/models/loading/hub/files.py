"""Which of a model's files the engine needs."""

from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from polyrail.errors import ModelError
from polyrail.models.checkpoints.weight_files import entry_file, weight_files
from polyrail.models.files import ADAPTER_CONFIG, CONFIG, CONFIGS, QUANTIZATION_CONFIGS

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
EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    *QUANTIZATION_CONFIGS,
)


def small_files(where: str, names: list[str]) -> list[str]:
    """Picks the tokenizer and config files from a model's file `names`, with the config last."""
    config = next((config for config in CONFIGS if config in names), None)
    if config is None:
        raise no_config(where, names)
    return [*_matching(names, SMALL_FILES), config]


def extra_chat_templates(names: list[str]) -> list[str]:
    """Picks the named chat templates, such as `tool_use`, which have a folder of their own."""
    prefix = "additional_chat_templates/"
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return [prefix + name for name in _matching(inside, ("*.jinja",))]


def is_complete(folder: Path) -> bool:
    has_tokenizer = bool(_matching(_files_in(folder), VOCABULARIES))
    return has_tokenizer and has_config(folder) and has_weights(folder)


def has_config(folder: Path) -> bool:
    return bool(_matching(_files_in(folder), CONFIGS))


def has_weights(folder: Path) -> bool:
    entry = entry_file(_files_in(folder))
    return bool(entry and all((folder / file).is_file() for file in weight_files(folder, entry)))


def _files_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file()]


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    at_top = [name for name in names if PureWindowsPath(name).name == name]
    return [name for pattern in patterns for name in at_top if fnmatchcase(name, pattern)]


def no_config(where: str, names: list[str]) -> ModelError:
    """The error for a model whose files, `names`, include no config."""
    if ADAPTER_CONFIG in names:
        return ModelError(
            f"{where} is an adapter and has no {CONFIG}. Give it as lora, with its base model."
        )
    if any(name.endswith(".gguf") for name in names):
        return ModelError(
            f"{where} has no {CONFIG}, and Polyrail does not read its GGUF files. "
            "Use the model's safetensors release."
        )
    return ModelError(
        f"{where} has no {CONFIG}. Use a whole model as transformers saves it, "
        "with its config, tokenizer and weights."
    )
