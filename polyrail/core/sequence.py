"""The scheduler's vocabulary. It is all integers: no tensors, no text."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple


def digest(earlier: bytes, tokens: list[int]) -> bytes:
    return blake2b(earlier + array("i", tokens).tobytes(), digest_size=16).digest()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0
    """How many of the tokens have their KV in `blocks`."""
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)

    @property
    def backlog(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, block: int, block_size: int, salt: bytes) -> bytes:
        """Names the KV of a full block, by all the tokens up to its end."""
        for index in range(len(self.keys), block + 1):
            tokens = self.tokens[index * block_size : (index + 1) * block_size]
            self.keys.append(digest(self.keys[-1] if self.keys else salt, tokens))
        return self.keys[block]


@dataclass(eq=False)
class Group:
    """Sequences with one prompt, which are admitted, preempted and given tokens together."""

    sequences: list[Sequence]
    salt: bytes = b""
    """Whatever else the KV depends on, such as an encoder's input."""
    indivisible: int = 0
    """So many leading tokens attend to one another, so they can only be computed at once."""
    cross_tokens: int = 0
    """The length of an encoder's output, whose KV the group keeps in `cross_blocks`."""
    logits_from: int | None = None
    """The first prompt position whose logits are still wanted. The cache cannot stand in for it."""

    trunk: int = 0
    """Set at admission: the tokens that the first sequence computes for all."""
    cross_blocks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.salt = digest(self.salt, self.sequences[0].tokens[: self.indivisible])

    def common_prefix(self) -> int:
        """Short of the last token, which each sequence must run to get its own logits."""
        columns = zip(*(sequence.tokens[:-1] for sequence in self.sequences), strict=False)
        length = 0
        for column in columns:
            if len(set(column)) > 1:
                break
            length += 1
        return length


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    group: Group
    sequence: Sequence
    start: int
    end: int


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Blocks to copy first, as (source, target)."""
    tokens: int = 0
