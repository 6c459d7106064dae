"""RoPE and its scalings, from a config in transformers' older or newer spelling."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.batch import Batch
from polyrail.models.config import Config
from polyrail.models.layers.basic import Add, RopeAngles, Scale
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature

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
        self.long: LongRope | None = None
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu") / rotary_dim
        if (theta := rope.positive("rope_theta", 10_000)) <= 1:
            raise rope.complaint("rope_theta", "above 1")
        frequencies, amplitude = 1 / theta**exponents, 1.0
        original = rope.size("original_max_position_embeddings", stated_context)
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        if kind_key not in rope.values and (others := rope.values.keys() - SHARED_KEYS):
            raise rope.complaint("rope_type", f"given beside {', '.join(sorted(others))}")
        match rope.values.get(kind_key, "default"):
            case "default" | "mrope":  # For text, M-RoPE is ordinary RoPE.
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
            case "proportional":  # Only the first pairs turn, but as if all of them did.
                factor = 1.0
                frequencies = frequencies / rope.positive("factor", 1)
                frequencies[int(rope.positive("partial_rotary_factor", 1) * rotary_dim // 2) :] = 0
            case "factors":  # GGUF's files store the result of Llama 3's scaling.
                factor = 1.0
                frequencies = frequencies / _factors(rope, "factors", len(frequencies))
            case "longrope":
                factor = 1.0  # its configs state the longer context
                amplitude = _longrope_amplitude(rope, stated_context, original)
                long = frequencies / _factors(rope, "long_factor", len(frequencies))
                frequencies = frequencies / _factors(rope, "short_factor", len(frequencies))
                self.long = LongRope(RopeAngles(long, amplitude), original)
            case _:
                kinds = "default, linear, dynamic, llama3, yarn, longrope or proportional"
                raise rope.complaint(kind_key, kinds)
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

    def inputs(self, ids: list[int]) -> PromptInputs:
        """A prompt with the token features that `forward` reads."""
        return self.long.inputs(ids) if self.long else PromptInputs(ids, marks=self.marks(len(ids)))

    def forward(self, batch: Batch) -> Tensor:
        angles = self.angles.forward(batch.positions, batch.marks.get("stretch"))
        return self.long.forward(angles, batch) if self.long else angles


class LongRope(nn.Module):
    """Gives all tokens of a sequence other frequencies, once it is longer than `short_length`.

    The keys that were cached before then are of no use, so the sequence is computed again.
    """

    def __init__(self, angles: RopeAngles, short_length: int) -> None:
        super().__init__()
        self.angles, self.mask, self.add = angles, Scale(), Add()
        self._short_length = short_length

    def inputs(self, ids: list[int]) -> PromptInputs:
        yes, no = TokenFeature(torch.float32, lambda _: 1), TokenFeature(torch.float32, lambda _: 0)
        long = PromptInputs(ids, marks={"is_short": no, "is_long": yes})
        if len(ids) > self._short_length:
            return long
        marks = {"is_short": yes, "is_long": no}
        return PromptInputs(ids, marks=marks, valid_length=self._short_length, when_longer=long)

    def forward(self, short_angles: Tensor, batch: Batch) -> Tensor:
        short = self.mask(short_angles, batch.marks["is_short"])
        return self.add.forward(
            short, self.mask(self.angles(batch.positions), batch.marks["is_long"])
        )


def partial_rope(
    config: Config, head_dim: int, default: float, interleaved: bool = False
) -> ops.Rope:
    """RoPE over the part of each head that `partial_rotary_factor` gives."""
    rope = rope_section(config)
    rotary_dim = int(head_dim * rope.positive("partial_rotary_factor", default))
    if not 0 < rotary_dim <= head_dim:
        raise rope.complaint("partial_rotary_factor", "a fraction of the head")
    return ops.Rope(head_dim=head_dim, rotary_dim=rotary_dim, interleaved=interleaved)


def yarn_score_factor(rope: Config) -> float:
    """What DeepSeek's models multiply attention scores by, besides YaRN's own amplitude."""
    if rope.values.get("rope_type", rope.values.get("type", "default")) == "default":
        return 1
    rate = rope.number("mscale_all_dim", 0)
    return _yarn_gain(rope.positive("factor"), rate) ** 2 if rate else 1


def _factors(rope: Config, key: str, pairs: int) -> Tensor:
    given = rope.values.get(key)
    if (
        not isinstance(given, list)
        or len(given) != pairs
        or not all(isinstance(one, int | float) and one > 0 for one in given)
    ):
        raise rope.complaint(key, f"a list of {pairs} numbers above 0")
    return torch.tensor(given, dtype=torch.float32, device="cpu")


def _longrope_amplitude(rope: Config, context: int, original: int) -> float:
    factor = max(rope.positive("factor", context / original), 1)
    return rope.positive("attention_factor", math.sqrt(1 + math.log(factor, max(original, 2))))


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


def _yarn_gain(factor: float, rate: float) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))


def _yarn_amplitude(rope: Config, factor: float) -> float:
    gain = partial(_yarn_gain, factor)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    return rope.positive("attention_factor", usual)
