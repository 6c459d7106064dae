"""A module for each engine, with two functions that take a `Job`.

`load` returns a `Loaded`, which is timed. `scorer` returns a `Score`, which gives the logits of the
same weights on the same kernels. The peers' modules run in the peers' environment, which has
neither Polyrail nor torch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Generate = Callable[[list[list[int]], int, int], list[list[int]]]
"""From prompts, a number of tokens and a number of beams, to each prompt's new tokens."""
Logits = NDArray[np.float32]
Score = Callable[[list[int], list[int]], Logits]
"""From a prompt and a forced output to the logits that predict each token of that output."""


@dataclass(frozen=True)
class Job:
    weights: str
    """The model, in the engine's own format."""
    bits: int
    threads: int
    longest: int
    """The most tokens in a prompt and its output."""
    context: int
    """How many tokens all prompts start with, to be read only once."""


@dataclass(frozen=True)
class Loaded:
    generate: Generate
    weight_bytes: int | None = None
    """The size of the weights that a decoding step reads, if the engine reports it."""
