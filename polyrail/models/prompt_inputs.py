"""The inputs that a family derives from a prompt."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from polyrail.models.images import ImageSpan


class TokenFeature(NamedTuple):
    """A number for each prompt token and generated token, such as a role or a RoPE factor."""

    dtype: torch.dtype
    """int32 or float32."""
    at: Callable[[int], float]
    """Returns the value for the token at a position in the sequence."""


def listed(values: Sequence[int], step: int = 0) -> TokenFeature:
    """A feature with `values` for the prompt. A generated token gets the last value plus `step`."""
    last = len(values) - 1
    return TokenFeature(torch.int32, lambda at: values[min(at, last)] + step * max(0, at - last))


@dataclass(frozen=True)
class PromptInputs:
    tokens: list[int]
    """The tokens that the output continues: the prompt, or the decoder's start token."""
    source: list[int] = field(default_factory=list)
    """The encoder's input, if the model has an encoder."""
    bidirectional: int = 0
    """How many leading tokens attend to one another in both directions, and so run in one step.

    If the prompt is continued, this excludes its last token.
    """
    marks: Mapping[str, TokenFeature] = field(default_factory=dict)
    """Token features, whose names are the same for every prompt. Prefix caching hashes them too."""
    valid_length: int = sys.maxsize
    """The longest sequence that these features are right for."""
    when_longer: "PromptInputs | None" = None
    """The inputs with which a sequence is computed again, once it is longer than `valid_length`."""
    adapter_id: int = 0
    """The engine sets this for a request that names an adapter. An id is never used again."""
    images: Sequence[ImageSpan] = ()
    """In the order of their positions. Prefix caching hashes their pixels."""
    has_bidirectional_images: bool = False
    """Whether an image's tokens attend to one another, so that no chunk may end among them."""
