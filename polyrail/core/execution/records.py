"""What goes into a step and what comes out of it, as plain numbers.

Neither record refers to a request, so the same one serves a local runner, the other ranks and a
captured graph.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from polyrail.models.images import ImageSpan, spans_as_json, spans_from_json

MAX_SCORED_ROWS = 64
"""Prompt positions whose logits are computed at once. A whole prompt's could take gigabytes."""
GREEDY = (0, 0, 1, 0, 0)
"""The settings of `ops.Sample` for a greedy row."""
GRAPH_FIELDS = ("is_greedy", "edits_logits")


@dataclass
class PenaltyInput:
    """The arguments of `ops.ApplyPenalties`. Its tables are flat, and may hold placeholders."""

    num_slots: int
    copies: list[int]
    additions: list[int]
    settings: list[tuple[float, ...]]


@dataclass
class SamplingInput:
    num_candidates: int = 0
    """For beams: how many of the best next tokens to return, in place of drawing one."""
    settings: list[tuple[float, ...]] = field(default_factory=list)
    """A row for `ops.Sample`. For a beam, only its temperature."""
    is_greedy: bool = False
    """Whether every row's temperature is 0."""
    edits_logits: bool = False
    """Whether there are edits, penalties or grammar bans."""
    forced_tokens: list[int] | None = None
    """The token that each row must give, or -1."""
    num_logprobs: int | None = None
    """How many of the best tokens to report. With None, no log-probabilities are computed."""
    edit_places: list[tuple[int, int]] = field(default_factory=list)
    edits: list[tuple[float, ...]] = field(default_factory=list)
    """With `edit_places`, the arguments of `ops.EditLogits`: biases and bans."""
    penalties: PenaltyInput | None = None
    banned_masks: dict[int, NDArray[np.bool_]] = field(default_factory=dict)
    """By row: whether its grammar forbids each token."""


@dataclass
class ModelInput:
    """The tokens of many sequences, end to end, with no padding."""

    token_ids: list[int]
    """A negative id is a placeholder: `-1 - row` is the previous step's token of that row."""
    positions: list[int]
    query_starts: list[int]
    """Each sequence's first row, then the number of rows."""
    seq_lens: list[int]
    slots: list[list[int]]
    """For each cache group that the step writes to: where each token's KV goes."""
    block_tables: list[list[tuple[int, ...]]] = field(default_factory=list)
    """For each cache group, a table for each sequence."""
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    state_sources: list[int] | None = None
    """For recurrent layers: the slot of each sequence's state, or `NO_STATE`."""
    state_targets: list[int] | None = None
    """The slot for the state after each token, or `NO_STATE`."""
    prefix_lens: list[int] | None = None
    """For a prefix LM: how many of each sequence's first tokens are bidirectional."""
    source_lens: list[int] | None = None
    token_features: dict[str, tuple[str, list[float]]] = field(default_factory=dict)
    """The family's named values for each token, such as roles, with the name of their dtype."""
    encoder_input: "ModelInput | None" = None
    """Sources to encode first. Its slots are in the cross-attention group."""
    adapter_ids: list[int] | None = None
    """Each sequence's adapter, or 0 for the base model. It is None if no sequence has one."""
    image_spans: Sequence[ImageSpan] = ()
    """The spans that have a token in this step, with positions in their own sequences."""
    image_sequences: list[int] = field(default_factory=list)
    """The sequence that each of those is in."""
    has_drafts: bool = False
    """Steps with draft tokens come in few sizes, so they are worth capturing."""

    prompt_logprob_rows: list[int] = field(default_factory=list)
    """Each of these rows gets the log-probability of its entry in `prompt_logprob_tokens`."""
    prompt_logprob_tokens: list[int] = field(default_factory=list)
    num_prompt_logprobs: int = 0
    logit_rows: list[int] = field(default_factory=list)
    """The rows of `sampling`, then those of `beams`."""
    sampling: SamplingInput | None = None
    beams: SamplingInput | None = None
    pooled_rows: list[tuple[int, int, int]] = field(default_factory=list)
    """For each text that is pooled: its first row, the end of its rows, and its first position."""

    @property
    def decodes(self) -> bool:
        """Whether each sequence has one token."""
        return len(self.token_ids) == len(self.seq_lens)

    def prompt_logprob_batches(self) -> Iterator[list[int]]:
        """Every tensor-parallel rank runs the output head on these, and then on `logit_rows`."""
        for start in range(0, len(self.prompt_logprob_rows), MAX_SCORED_ROWS):
            yield self.prompt_logprob_rows[start : start + MAX_SCORED_ROWS]

    def to_bytes(self) -> bytes:
        """For other ranks. Of sampling, they need only what decides which graph is replayed."""
        sampling = self.sampling and {name: getattr(self.sampling, name) for name in GRAPH_FIELDS}
        images = self.image_spans and spans_as_json(self.image_spans)
        changed = {"sampling": sampling, "beams": None, "image_spans": images}
        return json.dumps(vars(self) | changed, default=vars).encode()

    @classmethod
    def from_bytes(cls, message: bytes) -> Self:
        fields: dict[str, Any] = json.loads(message)
        encoder_input, sampling = fields.pop("encoder_input"), fields["sampling"]
        fields["sampling"] = sampling and SamplingInput(**sampling)
        fields["image_spans"] = (
            spans_from_json(fields["image_spans"]) if fields["image_spans"] else ()
        )
        return cls(**fields, encoder_input=encoder_input and cls(**encoder_input))


@dataclass
class Logprobs:
    """From the model's own distribution, with an entry for each row."""

    chosen: list[Any]
    """Of the row's token. For a beam, a list with that of each candidate."""
    top_ids: list[list[int]]
    top_values: list[list[float]]

    def top(self, row: int, count: int) -> dict[int, float]:
        return dict(zip(self.top_ids[row][:count], self.top_values[row], strict=False))


@dataclass
class ModelOutput:
    token_ids: list[int] = field(default_factory=list)
    """For each row of `sampling`, its token or `NO_TOKEN`."""
    logprobs: Logprobs | None = None
    candidate_ids: list[list[int]] = field(default_factory=list)
    """For each row of `beams`, its best next tokens, best first."""
    candidate_scores: list[list[float]] = field(default_factory=list)
    beam_logprobs: Logprobs | None = None
    prompt_logprobs: Logprobs | None = None
    pooled: list[list[float]] = field(default_factory=list)
    """For each entry of `pooled_rows`, its vector, or a cross-encoder's one score."""


class OutputFuture(NamedTuple):
    """A submitted step. `result()` waits for it, and must be called once, in submission order."""

    result: Callable[[], ModelOutput]
