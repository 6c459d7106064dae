from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from polyrail.models.prompt_inputs import PromptInputs
from polyrail.ops import AttentionMetadata


@dataclass
class Batch:
    """A model's whole input: the tokens of many sequences, end to end, with no padding."""

    ids: Tensor
    positions: Tensor
    rows: AttentionMetadata
    caches: Mapping[nn.Module, Tensor] | None = None
    """Each attention layer's KV cache. Without them, a batch must hold whole sequences."""
    marks: Mapping[str, Tensor] = field(default_factory=dict)
    """[tokens] for each mark of the family's `PromptInputs`."""
    cross: AttentionMetadata | None = None
    """The same queries, over the keys of each sequence's source."""
    handed: Tensor | None = None
    """[tokens, width]: what the previous stage of a pipeline made of these tokens."""
    paging: Mapping[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The block tables and slots of each attention layer outside the first KV cache group."""

    def metadata_for(self, layer: nn.Module) -> AttentionMetadata:
        if (paging := self.paging.get(layer)) is None:
            return self.rows
        return replace(self.rows, block_tables=paging[0], slots=paging[1])


def whole_sequences(layouts: Sequence[PromptInputs], on: torch.device) -> Batch:
    """For a model with no cache."""

    def placed(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=on)

    lengths = [len(layout.tokens) for layout in layouts]
    starts = [0, *accumulate(lengths)]
    places = [(layout, at) for layout in layouts for at in range(len(layout.tokens))]
    marks = {
        name: placed([layout.marks[name].at(at) for layout, at in places], mark.dtype)
        for name, mark in layouts[0].marks.items()
    }
    ids = placed([token for layout in layouts for token in layout.tokens])
    rows = AttentionMetadata(placed(starts), placed(lengths), starts, lengths)
    return Batch(ids, placed([at for _, at in places]), rows, marks=marks)
