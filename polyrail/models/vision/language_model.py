"""What changes in a language model that reads images: its positions, or its attention mask."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from polyrail.models.batch import Batch
from polyrail.models.config import Config
from polyrail.models.images import ImageSpan
from polyrail.models.layers.basic import Attention, SharedKVAttention
from polyrail.models.layers.rope import Rotary
from polyrail.models.prompt_inputs import PromptInputs, TokenFeature, listed

POSITION = "position"


class MultimodalRotary(Rotary):
    """M-RoPE: each of RoPE's frequencies follows a token's time, its row or its column.

    All tokens of an image have the same time, and the text after it goes on from the image's longer
    side. For text the three are equal, so a step without images runs ordinary RoPE over the times.
    """

    axes: Tensor

    def __init__(
        self, rope: Config, rotary_dim: int, context: int, sections: list[int], interleaved: bool
    ) -> None:
        """`sections` is the default number of frequencies for the time, the row and the column."""
        super().__init__(rope, rotary_dim, context)
        if self.long or super().marks(1):
            raise rope.complaint("rope_type", "default, linear, llama3 or yarn, to read images")
        sections, pairs = rope.values.get("mrope_section", sections), rotary_dim // 2
        is_list = isinstance(sections, list) and [type(one) for one in sections] == [int] * 3
        if not (is_list and (interleaved or sum(sections) == pairs)):
            raise rope.complaint("mrope_section", f"three numbers that add up to {pairs}")
        if interleaved:
            axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]
        else:
            axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        self.register_buffer("axes", torch.tensor(axes * 2, device="cpu"), persistent=False)

    def marks(self, prompt_length: int) -> dict[str, TokenFeature]:
        return {POSITION: TokenFeature(torch.int32, int)}

    def forward(self, batch: Batch) -> Tensor:
        times = batch.marks[POSITION]
        angles = self.angles.forward(times)
        for axis, offsets in enumerate(batch.images.grid_offsets if batch.images else (), 1):
            angles = torch.where(self.axes == axis, self.angles(times + offsets), angles)
        return angles


class BidirectionalImageAttention(Attention):
    """Causal attention, except that the tokens of an image all see one another.

    Those tokens attend a second time, with no causal mask, to the keys up to their image's end. So
    no kernel needs a mask of its own for this, and steps without images pay nothing.
    """

    def __init__(self, causal: Attention) -> None:
        super().__init__(causal.op)
        self.unmasked = SharedKVAttention(self)
        self.unmasked.op = replace(self.op, causal=False)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None, batch: Batch
    ) -> Tensor:
        if (images := batch.images) is None:
            return super().forward(q, k, v, angles, batch)
        image_queries, tables = q[images.rows], batch.metadata_for(self).block_tables
        assert angles is not None and tables is not None  # noqa: PT018
        output = super().forward(q, k, v, angles, batch)
        spans = replace(images.spans, block_tables=tables[images.sequences])
        only_images = replace(batch, rows=spans, paging={})
        unmasked = self.unmasked(image_queries, angles[images.rows], only_images)
        return output.index_copy(0, images.rows, unmasked)


def with_images(
    inputs: PromptInputs, spans: Sequence[ImageSpan], bidirectional: bool
) -> PromptInputs:
    marks = dict(inputs.marks)
    if POSITION in marks:
        marks[POSITION] = listed(_times(len(inputs.tokens), spans), step=1)
    longer = inputs.when_longer and with_images(inputs.when_longer, spans, bidirectional)
    return replace(
        inputs,
        marks=marks,
        images=spans,
        has_bidirectional_images=bidirectional,
        when_longer=longer,
    )


def _times(length: int, spans: Sequence[ImageSpan]) -> list[int]:
    """For the prompt and the first generated token, which may follow an image directly."""
    times: list[int] = []
    time = 0
    for span in spans:
        times += range(time, time := time + span.start - len(times))
        times += [time] * (count := span.end - span.start)
        time += max(span.width, count // span.width)
    return [*times, *range(time, time + length + 1 - len(times))]
