"""Runs the language model of a checkpoint that also holds a vision or audio tower."""

from collections.abc import Mapping
from typing import NamedTuple

from polyrail.models.config import Config, ConfigSchema
from polyrail.models.weight_names import WeightNames


class Wrapper(NamedTuple):
    """A model type that, given text alone, only passes it on to its language model."""

    text_type: str
    """The language model's type, if its own config names none."""
    is_tied: bool = False
    """The default of `tie_word_embeddings`."""
    text_defaults: Mapping[str, float] = {}
    """What published configs leave out of the text config of a `text_type`."""
    family: str | None = None
    """The model type whose family runs a `text_type` that has none of its own."""
    text_module: str = "language_model"
    may_be_flat: bool = False
    """Whether the language model's settings may be at the top level of the config."""


LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}
WRAPPERS = {
    "gemma4": Wrapper("gemma4_text", is_tied=True),
    "idefics3": Wrapper("llama", text_module="text_model"),
    "lfm2_vl": Wrapper("lfm2", is_tied=True),
    "lighton_ocr": Wrapper("qwen3", is_tied=True),
    "llava": Wrapper("llama", text_defaults=LLAMA_7B),
    "minicpmv4_6": Wrapper("qwen3_5_text"),
    "minicpmv4_7": Wrapper("qwen3_5_text"),
    "mistral3": Wrapper("mistral", is_tied=True),
    "nemotron_h_omni": Wrapper("nemotron_h"),
    "qwen2_5_vl": Wrapper(
        "qwen2_5_vl_text",
        text_defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
        family="qwen2",
        may_be_flat=True,
    ),
    "qwen3_5": Wrapper("qwen3_5_text"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text"),
    "qwen3_vl": Wrapper("qwen3_vl_text", text_defaults={"rope_theta": 5e5}, family="qwen3"),
}
TOWERS = (
    "audio_tower",
    "connector",
    "embed_audio",
    "embed_vision",
    "merger",
    "mlp1",
    "multi_modal_projector",
    "sound_encoder",
    "sound_projection",
    "vision_encoder",
    "vision_final_layernorm",
    "vision_model",
    "vision_projection",
    "vision_projector",
    "vision_tower",
    "visual",
)


def text_config(config: Config, wrapper: Wrapper) -> Config:
    key = "llm_config" if "llm_config" in config.values else "text_config"  # Nemotron's older name
    if not (text := config.section(key)).values:
        if not wrapper.may_be_flat:
            raise config.complaint("text_config", "the language model's config")
        text = config.changed(model_type=wrapper.text_type)
    is_tied = config.flag("tie_word_embeddings", wrapper.is_tied) or text.flag(
        "tie_word_embeddings"
    )
    if (text_type := text.values.get("model_type", wrapper.text_type)) == wrapper.text_type:
        text = text.read_in(ConfigSchema(defaults=wrapper.text_defaults))
        text_type = wrapper.family or text_type
    return text.changed(model_type=text_type, tie_word_embeddings=is_tied)


def beside_towers(names: WeightNames, wrapper: Wrapper) -> WeightNames:
    return names.but(
        prefixes=("model.", f"{wrapper.text_module}.", *names.prefixes),
        module_prefix=f"model.{wrapper.text_module}.",
        ignored=(*names.ignored, *(f"{tower}.*" for tower in TOWERS)),
    )
