"""What the scheduler works with: sequences, groups of them, and a step's share of their tokens."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from polyrail.models.images import spans_within
from polyrail.models.prompt_inputs import PromptInputs

BlockTable = tuple[int, ...]
"""A table is replaced and never edited, so a step's record can share it with the sequence."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]
    """The last may be a placeholder for a token that is still on the device."""
    num_computed: int = 0
    """The tokens whose KV was computed by steps that have finished."""
    num_scheduled: int = 0
    """The computed tokens, and those of steps that are still in flight."""
    block_tables: list[BlockTable] = field(default_factory=list)
    """One for each KV cache group. The list is empty while the sequence holds no blocks."""
    num_writable: int = 0
    """The sequence can grow to this length without allocating or copying a block."""
    block_hashes: list[bytes] = field(default_factory=list)
    states: dict[int, int] = field(default_factory=dict)
    """Its slots in the state cache, by the number of tokens that each state covers."""
    recent_snapshots: tuple[bytes, ...] = ()
    """The keys of its latest snapshots, which later ones will replace."""

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.num_scheduled


@dataclass(eq=False)
class SequenceGroup:
    """Sequences with one prompt, which are admitted, preempted and sampled together."""

    sequences: list[Sequence]
    prompt: PromptInputs
    priority: int = 0
    num_beams: int = 0
    """How many sequences a beam search will fork the group into."""
    logits_from: int | None = None
    """The first prompt position whose logits are still wanted, so a prefix hit must end there."""

    order: tuple[int, int] = (0, 0)
    """Its priority, then its place among arrivals. The lowest is served first."""
    is_running: bool = False
    num_uncached: int = 0
    """While it waits: its tokens that were not in the prefix cache, when that was first checked."""
    shared_prefix_len: int = 0
    """Set at admission: the tokens that the first sequence computes for all of them."""
    num_cached: int = 0
    """Set at admission: the tokens that were found in the prefix cache."""
    lasting_snapshots: tuple[int, ...] = ()
    """Set at admission: the positions at which later prompts are likely to branch off."""

    def __post_init__(self) -> None:
        prompt = self.prompt
        context = prompt.adapter_id, prompt.bidirectional, len(prompt.source), *prompt.source
        self._root_hash = self._hash(
            array("i", context).tobytes(), prompt.tokens, 0, prompt.bidirectional
        )

    @property
    def num_seqs(self) -> int:
        return max(len(self.sequences), self.num_beams)

    def block_hash(self, sequence: Sequence, index: int, block_size: int) -> bytes:
        """Identifies the KV of a full block by everything that the KV depends on."""
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            parent, start = hashes[-1] if hashes else self._root_hash, len(hashes) * block_size
            hashes.append(self._hash(parent, sequence.tokens, start, start + block_size))
        return hashes[index]

    def common_prefix_len(self) -> int:
        """Leaves out the last token, which each sequence must run to get logits of its own."""
        each = [sequence.tokens for sequence in self.sequences]
        return min(count_matching(min(each), max(each)), min(map(len, each)) - 1)

    def _hash(self, parent: bytes, tokens: list[int], start: int, end: int) -> bytes:
        digest = blake2b(parent + array("i", tokens[start:end]).tobytes(), digest_size=16)
        for feature in self.prompt.marks.values():
            digest.update(array("d", map(feature.at, range(start, end))))
        for span in spans_within(self.prompt.images, start, end):
            digest.update(span.key + span.start.to_bytes(4))
        return digest.digest()


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    group: SequenceGroup
    sequence: Sequence
    start: int
    end: int


@dataclass
class ScheduledStep:
    chunks: list[Chunk] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    """Copy on write: (source, target) blocks to copy before the forward pass."""
    admitted: list[SequenceGroup] = field(default_factory=list)
    num_tokens: int = 0
    """The tokens of the chunks and of the sources together."""
    draft_tokens: dict[Sequence, list[int]] = field(default_factory=dict)
    """Speculation adds these after the chunks of their sequences."""

    @property
    def to_encode(self) -> list[SequenceGroup]:
        """Newly admitted groups whose sources go through the encoder first."""
        return [group for group in self.admitted if group.prompt.source]


def count_matching(first: list[int], second: list[int]) -> int:
    """The length of the prefix that two lists have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
