"""How an embedder or a reranker turns hidden states into its result.

The settings are those that sentence-transformers saves beside a checkpoint, with its defaults.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from polyrail.errors import ModelError
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder, Encoder
from polyrail.models.files import (
    ENCODING_CONFIG,
    MODULES,
    PROMPTS_CONFIG,
    read_json,
    read_json_value,
)

logger = logging.getLogger(__name__)

MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older files have a flag for each mode. The vectors of several are joined in this order."""
UNLIMITED = 2**31


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    task: Literal["embed", "rerank"]
    modes: tuple[str, ...]
    pools_prompt: bool = True
    """Whether the tokens of the prompt that is put before a text count in the pooling."""
    normalizes: bool = False
    dimensions: int | None = None
    """The length to which embeddings are cut, unless a request gives its own."""
    applies_sigmoid: bool = False
    max_length: int = UNLIMITED
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @property
    def needs_whole_text(self) -> bool:
        """Whether a text's hidden states must all come from one step."""
        return self.modes != ("lasttoken",)


def read_pooling(folder: Path, config: Config, model: Decoder) -> PoolingConfig:
    general, encoding = _optional(folder / PROMPTS_CONFIG), _optional(folder / ENCODING_CONFIG)
    modules = _modules(folder)
    if isinstance(model, Encoder) and model.classifier is not None:
        _check_modules(folder, list(modules), allowed=[[]])
        sigmoid = _applies_sigmoid(general, config)
        pooling = PoolingConfig(task="rerank", modes=("cls",), applies_sigmoid=sigmoid)
    else:
        _check_modules(folder, list(modules), allowed=[[], ["Pooling"], ["Pooling", "Normalize"]])
        if (path := modules.get("Pooling")) is None:
            logger.warning("%s names no pooling, so embeddings are unnormalised means.", folder)
        stored = Config(read_json(path), str(path)) if path else Config({})
        pooling = PoolingConfig(
            task="embed",
            modes=_modes(stored),
            pools_prompt=stored.flag("include_prompt", True),
            normalizes="Normalize" in modules,
            dimensions=general.count("truncate_dim", 0) or None,
        )
    if "message" in encoding.section("modality_config").values:
        raise ModelError(
            f"{encoding.source} sends texts through the chat template, which Polyrail does not "
            "implement for embedders and rerankers."
        )
    prompts, default = general.section("prompts"), general.values.get("default_prompt_name")
    for name, prompt in prompts.values.items():
        if not isinstance(prompt, str):
            raise prompts.complaint(name, "a string")
    return replace(
        pooling,
        max_length=_max_length(encoding, _optional(folder / "tokenizer_config.json")),
        lowercases=encoding.flag("do_lower_case"),
        prompts=prompts.values,
        default_prompt_name=default and general.choice("default_prompt_name", prompts.values),
    )


def _optional(path: Path) -> Config:
    return Config(read_json(path) if path.exists() else {}, str(path))


def _modules(folder: Path) -> dict[str, Path]:
    """The modules after the transformer, in order, each with the path of its config."""
    path = folder / MODULES
    modules = {}
    listed = read_json_value(path) if path.exists() else []
    for module in listed if isinstance(listed, list) else [None]:
        match module:
            case {"type": str(kind), "path": str(inner)}:
                modules[kind.rpartition(".")[2]] = folder / inner / "config.json"
            case _:
                raise ModelError(f"{path} must list modules, each with a type and a path.")
    modules.pop("Transformer", None)
    return modules


def _check_modules(folder: Path, kinds: list[str], allowed: list[list[str]]) -> None:
    if kinds not in allowed:
        raise ModelError(
            f"{folder / MODULES} has the modules {', '.join(kinds)} after its transformer. "
            "Polyrail implements only an embedder's Pooling, and Normalize after that."
        )


def _modes(stored: Config) -> tuple[str, ...]:
    if (given := stored.values.get("pooling_mode")) is None:
        return tuple(mode for key, mode in MODE_FLAGS.items() if stored.flag(key)) or ("mean",)
    modes = tuple(given) if isinstance(given, list) and given else (given,)
    if not all(mode in MODE_FLAGS.values() for mode in modes):
        raise stored.complaint("pooling_mode", " or ".join(MODE_FLAGS.values()))
    return modes


def _applies_sigmoid(general: Config, config: Config) -> bool:
    """Each generation of sentence-transformers has kept this setting somewhere else."""
    for place, key in (
        (general, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if key in place.values:
            name = str(place.values[key]).rpartition(".")[2]
            if name not in ("Sigmoid", "Identity"):
                raise place.complaint(key, "torch's Sigmoid or Identity")
            return name == "Sigmoid"
    return True


def _max_length(encoding: Config, tokenizer_config: Config) -> int:
    # A tokenizer without a limit stores 1e30, as an integer or not.
    of_tokenizer = int(min(tokenizer_config.positive("model_max_length", UNLIMITED), UNLIMITED))
    return encoding.size("max_seq_length", of_tokenizer)
