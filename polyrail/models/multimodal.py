"""Runs the language model of a checkpoint that also holds a vision or audio tower."""

from typing import NamedTuple

from polyrail.models.config import Config
from polyrail.models.weight_names import WeightNames


class Wrapper(NamedTuple):
    """A model type that, given text alone, only passes it on to its language model."""

    text_type: str
    """The language model's type, if its own config names none."""
    is_tied: bool = False
    """The default of `tie_word_embeddings`."""


WRAPPERS = {
    "gemma4": Wrapper("gemma4_text", is_tied=True),
    "mistral3": Wrapper("mistral", is_tied=True),
    "qwen3_5": Wrapper("qwen3_5_text"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text"),
}
TOWERS = (
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_tower",
    "visual",
)


def text_config(config: Config, wrapper: Wrapper) -> Config:
    if not (text := config.section("text_config")).values:
        raise config.complaint("text_config", "the language model's config")
    is_tied = config.flag("tie_word_embeddings", wrapper.is_tied) or text.flag(
        "tie_word_embeddings"
    )
    return text.changed(
        model_type=text.values.get("model_type", wrapper.text_type), tie_word_embeddings=is_tied
    )


def beside_towers(names: WeightNames) -> WeightNames:
    return names.but(
        prefixes=("model.", "language_model.", *names.prefixes),
        module_prefix="model.language_model.",
        ignored=(*names.ignored, *(f"{tower}.*" for tower in TOWERS)),
    )
