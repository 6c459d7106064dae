"""Rebuilds the tokenizer that a GGUF file was converted from, as the files of transformers."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from polyrail.errors import ModelError
from polyrail.models.config import Config

KEY = "tokenizer.ggml"
CONTRACTION, LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
END_OF_TURN = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
)
"""A file names only one or two stop tokens, so llama.cpp knows the others by their text."""
MAX_PIECE = 256
"""No merges are derived for a longer piece, since that takes the square of its length."""


def _by_letters(number: str) -> str:
    return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    """How a byte-level vocabulary splits a text into words. A file gives only a name for it."""

    pattern: str | None = None
    then_as_gpt2: bool = False
    takes_whole_words: bool = False
    is_nfc: bool = False
    adds_bos: bool = False


LLAMA3 = Splitting(_by_letters(DIGITS), takes_whole_words=True, adds_bos=True)
QWEN2 = Splitting(_by_letters(DIGIT), is_nfc=True)
SPLITTINGS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN2),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_by_letters(DIGITS))),
    **dict.fromkeys(("tekken", "pixtral"), LLAMA3._replace(pattern=_by_case(DIGIT))),
    "gpt-2": Splitting(then_as_gpt2=True),
    "gpt-4o": Splitting(_by_case(DIGITS, f"{CONTRACTION}?")),
    "smollm": Splitting(then_as_gpt2=True),  # transformers 5 does not split off its digits first.
}


def write_tokenizer(metadata: Config, folder: Path) -> list[int]:
    """Returns the ids of the stop tokens."""
    tokens = _listed(metadata, "tokens", str)
    types = _listed(metadata, "token_type", int, len(tokens))
    vocabulary: dict[str, int] = {}
    for number, text in enumerate(tokens):  # Padding may repeat a text, and each id needs its own.
        vocabulary[f"{text}\0{number}" if text in vocabulary else text] = number
    kinds = "bos", "eos", "eot", "eom", "unknown", "padding"
    ids = {kind: metadata.values.get(f"{KEY}.{kind}_token_id", -1) for kind in kinds}
    named = {kind: tokens[id_] for kind, id_ in ids.items() if id_ in range(len(tokens))}
    if metadata.choice(f"{KEY}.model", ("gpt2", "llama")) == "gpt2":
        backend, adds_bos = _byte_level(metadata, vocabulary)
    else:
        backend, adds_bos = _sentencepiece(metadata, vocabulary, types, named.get("unknown")), True

    special = {TokenType.CONTROL, TokenType.UNKNOWN}
    is_phi = metadata.values.get("general.architecture") == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                text,
                special=kind in special or text in END_OF_TURN,
                normalized=False,
                # Phi's own markers swallow the whitespace after them, which the file does not say.
                rstrip=is_phi and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in zip(vocabulary, types, strict=True)
            if text and kind in (*special, TokenType.USER_DEFINED)
        ]
    )
    ends = {
        "bos": metadata.flag(f"{KEY}.add_bos_token", adds_bos),
        "eos": metadata.flag(f"{KEY}.add_eos_token"),
    }
    added = [kind for kind, is_added in ends.items() if is_added and kind in named]
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added),
        special_tokens=[
            {"id": kind, "ids": [ids[kind]], "tokens": [named[kind]]} for kind in added
        ],
    )
    backend.save(str(folder / "tokenizer.json"), pretty=False)

    spellings = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    settings: dict[str, Any] = {
        f"{ours}_token": named.get(kind) for kind, ours in spellings.items()
    }
    names = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {
        name: metadata.values[key] for name, key in names.items() if key in metadata.values
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": templates})
    )
    stops = (*(named.get(kind) for kind in ("eos", "eot", "eom")), *END_OF_TURN)
    return sorted({vocabulary[text] for text in stops if text in vocabulary})


def _listed(metadata: Config, name: str, kind: type, length: int | None = None) -> list[Any]:
    values = metadata.values.get(f"{KEY}.{name}")
    if not (values and isinstance(values, list) and isinstance(values[0], kind)) or (
        length not in (None, len(values))
    ):
        raise ModelError(f"{metadata.source} has no valid {KEY}.{name}. Convert the model again.")
    return values


def _byte_level(metadata: Config, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    splitting = SPLITTINGS[metadata.choice(f"{KEY}.pre", SPLITTINGS)]
    merges = [tuple(merge.split(" ")) for merge in _listed(metadata, "merges", str)]
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= vocabulary.keys() for pair in merges):
        raise ModelError(
            f"{metadata.source} has merges of unknown tokens. Convert the model again."
        )
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words))
    steps: list[Any] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.then_as_gpt2)
    ]
    if splitting.pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    if splitting.is_nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    metadata: Config, vocabulary: dict[str, int], types: list[int], unknown: str | None
) -> Tokenizer:
    """SentencePiece merges the two neighbours that make the piece with the best score."""
    scores = _listed(metadata, "scores", float, len(types))
    pieces = {text for text, id_ in vocabulary.items() if types[id_] == TokenType.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(pieces, key=lambda text: (-scores[vocabulary[text]], vocabulary[text]))
        for cut in range(1, len(text) if len(text) <= MAX_PIECE else 0)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    backend = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space := metadata.flag(f"{KEY}.add_space_prefix", True):
        steps.append(decoders.Strip(" ", left=1))
    scheme = "first" if adds_space else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)
    return backend
