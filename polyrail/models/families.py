"""From a config to a model that has shapes but no weights yet."""

import torch

from polyrail.errors import ModelError
from polyrail.models.config import Config
from polyrail.models.decoder import Decoder
from polyrail.models.gpt2 import Gpt2
from polyrail.models.llama import Llama
from polyrail.models.qwen2 import Qwen2

FAMILIES = {"gpt2": Gpt2, "llama": Llama, "qwen2": Qwen2}


def skeleton(config: Config) -> Decoder:
    model_type = config.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{config.source}: the architecture with model_type {model_type!r} is not supported. "
            f"Polyrail runs: {', '.join(FAMILIES)}."
        )
    if quantization := config.section("quantization_config"):
        raise ModelError(
            f"{config.source}: weights quantised with {quantization.get('quant_method')!r} are "
            "not supported. Use the original checkpoint."
        )
    with torch.device("meta"):
        model: Decoder = FAMILIES[model_type](config)
    return model
