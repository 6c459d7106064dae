"""mBART and mBART-50, which add a language code to the source text."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers

from polyrail.errors import ModelError, suggest
from polyrail.text.spec import Language, TokenizerSpec

CLASSES = ("MBartTokenizer", "MBart50Tokenizer")
CODE = re.compile(r"[a-z]{2}_[A-Z]{2}")


def language_codes(backend: tokenizers.Tokenizer) -> dict[str, int]:
    """Read from the vocabulary, so that a language which a fine-tune has added counts too."""
    return {token: id_ for token, id_ in backend.get_vocab().items() if CODE.fullmatch(token)}


def with_languages(
    spec: TokenizerSpec, codes: Mapping[str, int], class_name: str, settings: Mapping[str, Any]
) -> TokenizerSpec:
    end = [] if spec.eos_token_id is None else [spec.eos_token_id]
    code_first = class_name == "MBart50Tokenizer"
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
