"""The scheduler's vocabulary. It is all plain numbers: no tensors, no text."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from polyrail.models.prompt_inputs import PromptInputs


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


@dataclass(eq=False)
class Group:
    """Sequences with one prompt, which are admitted, preempted and given tokens together."""

    sequences: list[Sequence]
    layout: PromptInputs
    logits_from: int | None = None
    """The first prompt position whose logits are still wanted. The cache cannot stand in for it."""
    grows_to: int = 0
    """How many sequences it may have after `Scheduler.regroup`."""

    trunk: int = 0
    """Set at admission: the tokens that the first sequence computes for all."""
    cross_blocks: list[int] = field(default_factory=list)
    """The KV of the encoded source, for all the sequences."""

    def __post_init__(self) -> None:
        layout = self.layout
        source = array("i", [layout.bidirectional, len(layout.source), *layout.source]).tobytes()
        self._first_key = self._digest(source, layout.tokens, 0, layout.bidirectional)

    @property
    def seats(self) -> int:
        return max(len(self.sequences), self.grows_to)

    def key(self, sequence: Sequence, block: int, size: int) -> bytes:
        """Names the KV of a full block, by all that it depends on."""
        keys = sequence.keys
        for start in range(len(keys) * size, (block + 1) * size, size):
            earlier = keys[-1] if keys else self._first_key
            keys.append(self._digest(earlier, sequence.tokens, start, start + size))
        return keys[block]

    def _digest(self, earlier: bytes, tokens: list[int], start: int, end: int) -> bytes:
        digest = blake2b(earlier + array("i", tokens[start:end]).tobytes(), digest_size=16)
        for mark in self.layout.marks.values():
            digest.update(array("d", map(mark.at, range(start, end))))
        return digest.digest()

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
    """In the chunks."""
    admitted: list[Group] = field(default_factory=list)
    """Groups that come in, or back."""
    to_encode: list[Group] = field(default_factory=list)
    """Those of them whose sources are encoded first."""
    recurs: bool = False
    """Whether its size is worth recording, even if a sequence has several tokens."""

    @property
    def load(self) -> int:
        return self.tokens + sum(len(group.layout.source) for group in self.to_encode)
