"""RoPE and its scalings, from a config in transformers' older or newer spelling."""

import math

import torch
from torch import Tensor, nn

from polyrail.models.batch import Batch
from polyrail.models.config import Config
from polyrail.models.layers.basic import RopeAngles
from polyrail.models.prompt_inputs import TokenFeature

SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
"""These keys may be at the top level of a config, or in its section on RoPE."""


def rope_section(config: Config) -> Config:
    scaling = config.section("rope_scaling")
    section = scaling if scaling.values else config.section("rope_parameters")
    outside = {**config.values, **config.section("rope_parameters").values}
    inherited = {key: outside[key] for key in SHARED_KEYS if key in outside}
    return section.changed(**inherited | section.values)


class Rotary(nn.Module):
    """Computes a batch's RoPE angles. `context_length` is the context after RoPE scaling."""

    def __init__(self, rope: Config, rotary_dim: int, stated_context: int) -> None:
        super().__init__()
        self._stated_context = stated_context
        self._dynamic_factor: float | None = None
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
        if (theta := rope.positive("rope_theta", 10_000)) <= 1:
            raise rope.complaint("rope_theta", "above 1")
        frequencies, amplitude = 1 / theta**exponents, 1.0
        original = rope.size("original_max_position_embeddings", stated_context)
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        if kind_key not in rope.values and (others := rope.values.keys() - SHARED_KEYS):
            raise rope.complaint("rope_type", f"given beside {', '.join(sorted(others))}")
        match rope.values.get(kind_key, "default"):
            case "default":
                factor = 1.0
            case "linear":
                factor = rope.positive("factor")
                frequencies = frequencies / factor
            case "dynamic":
                rope.require("alpha", None)
                self._dynamic_factor = factor = rope.positive("factor")
            case "llama3":
                factor = 1.0  # its configs state the longer context
                frequencies = _llama3(frequencies, rope, original)
            case "yarn":
                factor = rope.positive("factor", stated_context / original)
                frequencies = _yarn(frequencies, rope, original, factor, theta)
                amplitude = _yarn_amplitude(rope, factor)
            case _:
                raise rope.complaint(kind_key, "default, linear, dynamic, llama3 or yarn")
        self.context_length = max(stated_context, int(original * factor))
        self.angles = RopeAngles(frequencies, amplitude)

    def marks(self, prompt_length: int) -> dict[str, TokenFeature]:
        """The token features for dynamic NTK scaling.

        As in transformers, the whole prompt has one factor, which then grows with each new token.
        """
        if (factor := self._dynamic_factor) is None:
            return {}
        trained = self._stated_context

        def stretch(at: int) -> float:
            return 1 + factor * (max(trained, prompt_length, at + 1) / trained - 1)

        return {"stretch": TokenFeature(torch.float32, stretch)}

    def forward(self, batch: Batch) -> Tensor:
        return self.angles.forward(batch.positions, batch.marks.get("stretch"))


def _llama3(frequencies: Tensor, rope: Config, original: int) -> Tensor:
    """Scales down the low frequencies, keeps the high ones, and interpolates between them."""
    turns = original * frequencies / (2 * math.pi)
    few, often = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = ((turns - few) / (often - few)).clamp(0, 1)
    return torch.lerp(frequencies / rope.positive("factor"), frequencies, kept)


def _yarn(frequencies: Tensor, rope: Config, original: int, factor: float, theta: float) -> Tensor:
    """Like `_llama3`, but interpolates linearly in the index of the frequency."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), theta)

    first = pair_that_turns(rope.number("beta_fast", 0) or 32)
    last = pair_that_turns(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (torch.arange(pairs, device="cpu") - first) / (last - first or 1e-3)
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))


def _yarn_amplitude(rope: Config, factor: float) -> float:
    def gain(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    return rope.positive("attention_factor", usual)
