"""What a family makes of a prompt, beyond its ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class TokenFeature(NamedTuple):
    """A number for each token of a sequence, generated ones too: a role, say, or a RoPE factor."""

    dtype: torch.dtype
    """int32 or float32."""
    at: Callable[[int], float]
    """From a token's place in the sequence."""


def listed(values: Sequence[int], step: int = 0) -> TokenFeature:
    """A prompt's values. Each generated token's is the one before it, plus `step`."""
    last = len(values) - 1
    return TokenFeature(torch.int32, lambda at: values[min(at, last)] + step * max(0, at - last))


@dataclass(frozen=True)
class PromptInputs:
    tokens: list[int]
    """What the output continues: the prompt, or the token that starts a decoder."""
    source: list[int] = field(default_factory=list)
    """What an encoder reads."""
    bidirectional: int = 0
    """So many leading tokens all attend to one another. The last token is never among them."""
    marks: Mapping[str, TokenFeature] = field(default_factory=dict)
    """A model's prompts all have the same ones. They are part of a cached block's key."""
