"""The records into which every kind of training data is converted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from polyrail.errors import OptionError

Ids = NDArray[Any]


class Row(NamedTuple):
    """One sequence. Its tokens attend to no other row."""

    ids: Ids
    scored: NDArray[np.bool_]
    """For each id after the first, whether the loss counts its prediction."""


@dataclass
class Example:
    """A conversation, a pair of answers, or a window of text."""

    rows: list[Row]
    reference_margin: float = 0
    """For a pair: by how much the untrained model prefers the first, in log-probability."""
    shared_prefix_len: int = 0
    """The rows start with this many tokens in common, which are computed only once."""

    @property
    def tokens(self) -> int:
        """The number of input tokens. The last token of a row is only a target."""
        repeated = (len(self.rows) - 1) * self.shared_prefix_len
        return sum(len(row.scored) for row in self.rows) - repeated


def row_by_row(examples: list[Example]) -> list[Example]:
    return [Example([row]) for example in examples for row in example.rows]


class Dataset(Protocol):
    checksum: int
    was_misread: bool
    """Whether the first release left out a part of some row, and so had another checksum."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Example: ...


def check_ids(path: Path, ids: Ids, vocab_size: int) -> None:
    for extreme in (ids.min(), ids.max()):
        if not 0 <= extreme < vocab_size:
            raise OptionError(
                f"{path} gives the token id {extreme}, and the model has only {vocab_size}. "
                "Check that the tokenizer is this model's."
            )
