"""RoPE's frequencies, from a config in transformers' older or newer spelling."""

import math

import torch
from torch import Tensor

from polyrail.models.config import Config


def rope_frequencies(config: Config, rotary_dim: int) -> Tensor:
    if rotary_dim % 2:
        raise config.complaint("head_dim", "even, since RoPE turns pairs")
    section = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    rope = Config(config.section(section), f"{config.source}, {section}")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
    frequencies: Tensor = 1 / theta**exponents
    kind_key = "rope_type" if "rope_type" in rope.values else "type"
    match rope.values.get(kind_key, "default"):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope.number("factor")
        case "llama3":
            return _slow_the_long_waves(frequencies, rope)
    raise rope.complaint(kind_key, "default, linear or llama3")


def _slow_the_long_waves(frequencies: Tensor, rope: Config) -> Tensor:
    """Waves that turn few times in the original context slow down; those that turn often stay."""
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    few, often = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((turns - few) / (often - few)).clamp(0, 1)
    return torch.lerp(frequencies / rope.number("factor"), frequencies, kept)
