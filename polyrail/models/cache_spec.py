"""What a layer keeps from one step to the next."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CacheSpec:
    """Layers with equal specs keep the same tokens, so they can share a block table."""

    kind: Literal["full", "sliding_window", "cross_attention"]
    window: int = 0
    """For a sliding window: how many keys a query sees, its own included."""
