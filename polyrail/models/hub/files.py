"""Which of a model's files the engine needs."""

from pathlib import Path

from polyrail.errors import ModelError
from polyrail.models.checkpoint import INDEX, WEIGHTS, read_index

CONFIG = "config.json"
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
# The config comes last, so that a cache which has it has the others too.
SMALL_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    CONFIG,
)


def has_config(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def has_weights(folder: Path) -> bool:
    if (folder / WEIGHTS).is_file():
        return True
    index = folder / INDEX
    return index.is_file() and all((folder / shard).is_file() for shard in read_index(index))


def no_config(where: str, names: list[str]) -> ModelError:
    """The error for a model whose files, `names`, include no config."""
    if any(name.endswith(".gguf") for name in names):
        return ModelError(
            f"{where} has no {CONFIG}, and Polyrail does not read its GGUF files. "
            "Use the model's safetensors release."
        )
    return ModelError(
        f"{where} has no {CONFIG}. Use a whole model as transformers saves it, "
        "with its config, tokenizer and safetensors weights."
    )
