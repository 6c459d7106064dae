"""The tensors that a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from polyrail.models.prompt_inputs import PromptInputs
from polyrail.ops import AttentionMetadata


@dataclass
class ImageTokens:
    """The tokens of a batch that stand for images. Such a batch is never captured."""

    rows: Tensor
    """Int64: their rows in the batch."""
    features: Sequence[Tensor]
    """Their embeddings, and then what DeepStack adds after each of the first blocks.

    A pipeline stage that needs neither has none.
    """
    grid_offsets: Tensor
    """[2, tokens of the batch]: a token's row and column in its image, and 0 for text."""
    spans: AttentionMetadata
    """Divides them by span, as sequences that each end where their span does. It has no tables."""
    sequences: Tensor
    """Int64: the batch's sequence that each span is in."""


@dataclass
class SharedPrefixes:
    """For sequences that start alike, in a batch that holds those tokens only once.

    Most layers see each token by itself. Attention is given the keys and values of the whole
    sequences, and a recurrent layer all of their inputs.
    """

    sources: Tensor
    """Int64: for each token of the whole sequences, its row in the batch."""
    kept: Tensor
    """Int64: for each row of the batch, its first token among the whole sequences'."""
    attention: AttentionMetadata
    """The batch's own rows as the queries, each sequence's with all of its keys."""


@dataclass
class Batch:
    """A model's whole input: the tokens of many sequences, end to end, with no padding."""

    ids: Tensor
    positions: Tensor
    rows: AttentionMetadata
    caches: Mapping[nn.Module, Tensor] | None = None
    """Each layer's KV cache or recurrent states. Without them, a batch holds whole sequences."""
    marks: Mapping[str, Tensor] = field(default_factory=dict)
    """The token features of the family's `PromptInputs`, by name. Each has shape [tokens]."""
    cross: AttentionMetadata | None = None
    """For cross-attention: the same queries, with the keys of each sequence's encoder output."""
    handed: Tensor | None = None
    """[tokens, width]: the previous pipeline stage's output for these tokens."""
    paging: Mapping[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The block tables and slots of each attention layer outside the first KV cache group."""
    carried: Tensor | None = None
    """[tokens, width]: the result of the model's `carried_inputs`, on every pipeline stage."""
    shared_kv: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Without caches: the keys and values of each attention layer that later layers read."""
    images: ImageTokens | None = None
    shared_prefixes: SharedPrefixes | None = None
    """Only training sets it. `rows` then describes the whole sequences."""

    def expanded(self, x: Tensor) -> Tensor:
        """Repeats the rows of shared prefixes, to give those of the whole sequences."""
        return x if (shared := self.shared_prefixes) is None else x.index_select(0, shared.sources)

    def contracted(self, y: Tensor) -> Tensor:
        """The inverse of `expanded`."""
        return y if (shared := self.shared_prefixes) is None else y.index_select(0, shared.kept)

    def metadata_for(self, layer: nn.Module) -> AttentionMetadata:
        if self.shared_prefixes:
            return self.shared_prefixes.attention
        if (paging := self.paging.get(layer)) is None:
            return self.rows
        return replace(self.rows, block_tables=paging[0], slots=paging[1])


def whole_sequences(prompts: Sequence[PromptInputs], on: torch.device) -> Batch:
    """A batch of complete sequences, for a model that runs without a KV cache."""

    def tensor(values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=on)

    lengths = [len(prompt.tokens) for prompt in prompts]
    starts = [0, *accumulate(lengths)]
    positions = [(prompt, at) for prompt in prompts for at in range(len(prompt.tokens))]
    features = {
        name: tensor([prompt.marks[name].at(at) for prompt, at in positions], feature.dtype)
        for name, feature in prompts[0].marks.items()
    }
    ids = tensor([token for prompt in prompts for token in prompt.tokens])
    metadata = AttentionMetadata(tensor(starts), tensor(lengths), starts, lengths)
    return Batch(ids, tensor([at for _, at in positions]), metadata, marks=features)
