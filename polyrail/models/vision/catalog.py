"""The model types that read images, and how a language model's skeleton gets its tower."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from polyrail.errors import ModelError
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.families import FAMILIES
from polyrail.models.families.llama import Llama
from polyrail.models.files import PROCESSOR_CONFIGS, list_folder
from polyrail.models.layers.basic import Linear
from polyrail.models.layers.rope import rope_section
from polyrail.models.multimodal import WRAPPERS, text_config
from polyrail.models.vision.language_model import BidirectionalImageAttention, MultimodalRotary
from polyrail.models.vision.processing import (
    Gemma3Processor,
    Idefics3Processor,
    ImageProcessor,
    QwenProcessor,
)
from polyrail.models.vision.qwen import Qwen3Tower, Qwen25Tower
from polyrail.models.vision.siglip import Gemma3Tower, Idefics3Tower
from polyrail.models.vision_tower import VisionTower


class VisionFamily(NamedTuple):
    tower: Callable[[Config, int], VisionTower]
    processor: type[ImageProcessor]
    mrope_sections: list[int] | None = None
    """The default of `mrope_section`, if the language model has M-RoPE."""
    interleaves_mrope: bool = True


QWEN3_5 = VisionFamily(Qwen3Tower, QwenProcessor, [11, 11, 10])
VISION_FAMILIES = {
    "gemma3": VisionFamily(Gemma3Tower, Gemma3Processor),
    "idefics3": VisionFamily(Idefics3Tower, Idefics3Processor),
    "qwen2_5_vl": VisionFamily(Qwen25Tower, QwenProcessor, [16, 24, 24], interleaves_mrope=False),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_vl": VisionFamily(Qwen3Tower, QwenProcessor, [24, 20, 20]),
}


def add_tower(
    model: Decoder, config: Config, folder: Path, processor_changes: Mapping[str, Any]
) -> ImageProcessor:
    """If the model cannot read images, it stays as it is and a `ModelError` says why."""
    model_type = str(config.values.get("model_type"))
    if (family := VISION_FAMILIES.get(model_type)) is None:
        raise ModelError(f"only these model types can: {', '.join(VISION_FAMILIES)}")
    if not (isinstance(model, Llama) and type(model) in FAMILIES.values()):
        raise ModelError("it runs on the general backend, or on a plugin's family")
    if not set(PROCESSOR_CONFIGS).intersection(list_folder(folder)):
        raise ModelError(f"it has no {PROCESSOR_CONFIGS[0]}")
    with torch.device("meta"):
        tower = family.tower(config, model.width)
    processor = family.processor(folder, processor_changes, tower)
    if sections := family.mrope_sections:
        text = text_config(config, WRAPPERS[model_type]).read_in(model.dialect)
        sizes = model.rope.rotary_dim, text.size("max_position_embeddings")
        model.rotary = MultimodalRotary(
            rope_section(text), *sizes, sections, family.interleaves_mrope
        )
    if tower.bidirectional_tokens:
        for block in model.blocks:
            attention: Any = block.attention
            attention.attend = BidirectionalImageAttention(attention.attend)
    for layer in tower.modules():
        if isinstance(layer, Linear):  # Published quantised models leave their towers alone too.
            layer.quantizable = False
    model.tower, model.names = tower, tower.added_to(model.names)
    return processor
