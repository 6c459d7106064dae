"""Tokenizers that transformers can read, with the ids that it gives."""

import codecs
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from polyrail.errors import ModelError, first_line
from polyrail.models.files import blaming, read_bytes, read_text
from polyrail.text.files import read_config, read_optional
from polyrail.text.loaders.classes import (
    apply_class,
    class_name,
    is_left_to_transformers,
    with_languages,
)
from polyrail.text.spec import TokenizerSpec
from polyrail.text.vocabularies.huggingface import HuggingFaceVocabulary

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
OTHER_VOCABULARY_FILES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Loaded = tuple[tokenizers.Tokenizer, dict[str, str]]
"""A tokenizer, and the text of its `bos_token`, `eos_token` and so on."""


def load(folder: Path) -> TokenizerSpec | None:
    """Returns None if the folder has no tokenizer files."""
    if (folder / "tokenizer.json").exists() and is_left_to_transformers(read_config(folder)):
        backend, special_tokens = _through_transformers(folder, ["tokenizer.json"])
    elif (folder / "tokenizer.json").exists():
        backend, special_tokens = _from_tokenizer_json(folder)
    elif files := _present(folder, OTHER_VOCABULARY_FILES):
        backend, special_tokens = _through_transformers(folder, files)
    elif settings := _present(folder, SETTINGS_FILES):
        raise ModelError(f"{folder} has {settings[0]} but no tokenizer.json. Download that too.")
    else:
        return None
    vocabulary = HuggingFaceVocabulary(backend)
    eos = special_tokens.get("eos_token")
    spec = TokenizerSpec(
        vocabulary,
        *vocabulary.special_ids_around_text(),
        pair_layout=cache(vocabulary.pair_layout),
        eos_token_id=backend.token_to_id(eos) if eos else None,
        special_tokens_map=special_tokens,
    )
    stated = read_optional(folder / "tokenizer_config.json")
    return with_languages(spec, backend, class_name(stated, read_config(folder)), stated)


def _present(folder: Path, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if (folder / name).exists()]


def _from_tokenizer_json(folder: Path) -> Loaded:
    with blaming(folder / "tokenizer.json"):
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    # As in transformers, the file's post-processor overrules add_bos_token and add_eos_token.
    settings = read_optional(folder / "tokenizer_config.json")
    with blaming(folder / "tokenizer_config.json"):
        defaults = apply_class(backend, settings, read_config(folder))
        if "added_tokens_decoder" in settings:
            added = {int(id_): _token(one) for id_, one in settings["added_tokens_decoder"].items()}
        else:  # An older checkpoint, which keeps these settings in separate files.
            settings |= read_optional(folder / "special_tokens_map.json")
            added = _older_added_tokens(folder, settings) | backend.get_added_tokens_decoder()
        backend.add_tokens([added[id_] for id_ in sorted(added)])

        named, unnamed = _special_tokens(defaults | settings)
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        special = [*named.values(), *unnamed]
        backend.add_special_tokens([token for token in special if token.content not in known])
    return backend, {name: token.content for name, token in named.items()}


def _older_added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, Any]:
    named, unnamed = _special_tokens(settings)
    special = {token.content for token in (*named.values(), *unnamed)}
    with blaming(folder / "added_tokens.json"):
        return {
            int(id_): tokenizers.AddedToken(text, special=text in special)
            for text, id_ in read_optional(folder / "added_tokens.json").items()
        }


def _special_tokens(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the special tokens that have a name, such as `eos_token`, and those that do not."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        settings, extra = {**settings, **extra}, settings.get("additional_special_tokens") or []
    named = {
        name: _token(entry)
        for name, entry in settings.items()
        if name.endswith("_token") and entry and isinstance(entry, str | dict)
    }
    return named, [_token(entry) for entry in extra]


def _token(entry: str | Mapping[str, Any]) -> tokenizers.AddedToken:
    if isinstance(entry, str):
        return tokenizers.AddedToken(entry, special=True)
    flags = {flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)


def _through_transformers(folder: Path, vocabulary: list[str]) -> Loaded:
    if vocabulary in (["vocab.json"], ["merges.txt"]):
        raise ModelError(f"{folder} needs both vocab.json and merges.txt. Download the other too.")
    # transformers sees a copy: one without byte order marks, and without the checkpoint's code.
    with TemporaryDirectory() as copy:
        for name in vocabulary + _present(folder, (*SETTINGS_FILES, "config.json")):
            if name.endswith(".json"):
                read_optional(folder / name)  # transformers' error would not name the file.
            content = read_bytes(folder / name)
            Path(copy, name).write_bytes(content.removeprefix(codecs.BOM_UTF8))

        from transformers import AutoTokenizer

        try:
            converted: Any = AutoTokenizer.from_pretrained(
                copy, local_files_only=True, trust_remote_code=False
            )
            return converted.backend_tokenizer, dict(converted.special_tokens_map)
        except Exception as error:
            other_cure = "" if "tokenizer.json" in vocabulary else ", or add a tokenizer.json"
            raise ModelError(
                f"No tokenizer can be built from {' and '.join(vocabulary)} in {folder} "
                f"({first_line(error)}). Download the files again{other_cure}."
            ) from error
