from dataclasses import dataclass

import torch
from torch import Tensor

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class RopeAngles(Op):
    """Cosines and sines of `position * frequency`: computed once a step, used by every layer."""

    name = "rope_angles"

    amplitude: float = 1

    def __call__(self, positions: Tensor, frequencies: Tensor, stretches: Tensor | None) -> Tensor:
        """[tokens], float32 [pairs] -> float32 [tokens, 2 * pairs], cosines first.

        `stretches` is float32 [tokens] and applies NTK scaling. A token's last frequency is divided
        by its stretch, its first is unchanged, and those between are divided by intermediate powers
        of the stretch.
        """
        if stretches is not None:
            powers = torch.linspace(0, 1, len(frequencies), device=frequencies.device)
            frequencies = frequencies / stretches[:, None] ** powers
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.amplitude


@dataclass(frozen=True, kw_only=True)
class Rope(Op):
    """Rotary position embedding: rotates pairs among the first `rotary_dim` values of each head."""

    name = "rope"

    head_dim: int
    rotary_dim: int
    interleaved: bool = False
    """Pairs are neighbours, as in GPT-J, rather than `rotary_dim / 2` apart, as in Llama."""

    def __call__(self, q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """`q` is [tokens, heads * head_dim] and `k` is [tokens, kv_heads * head_dim]."""
        return self._rotate(q, angles), self._rotate(k, angles)

    def _rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        heads = x.unflatten(-1, (-1, self.head_dim)).float()
        pairs, rest = heads[..., : self.rotary_dim], heads[..., self.rotary_dim :]
        a, b = (pairs[..., 0::2], pairs[..., 1::2]) if self.interleaved else pairs.chunk(2, dim=-1)
        pair_axis = -1 if self.interleaved else -2
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=pair_axis).flatten(-2)
        return torch.cat([turned, rest], dim=-1).flatten(-2).to(x.dtype)
