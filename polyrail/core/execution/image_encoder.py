"""Runs the vision tower for the images of a step, and caches what it gives."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from polyrail import ops
from polyrail.core.execution.records import ModelInput
from polyrail.models.batch import ImageTokens
from polyrail.models.images import ImageSpan, Tile
from polyrail.models.vision.decoding import decode
from polyrail.models.vision.processing import ImageProcessor
from polyrail.models.vision_tower import VisionTower

IMAGE_CACHE_BYTES = 256 * 2**20


class ImageEncoder:
    """Every rank has one. They all get the same steps, so they run the tower at the same times."""

    def __init__(
        self,
        tower: VisionTower | None,
        processor: ImageProcessor,
        registry: ops.OpRegistry,
        max_pixels: int,
    ) -> None:
        self._tower, self._processor, self._max_pixels = tower, processor, max_pixels
        self._device, self._dtype = registry.device, registry.activation_dtype
        self._features: OrderedDict[bytes, list[Tensor]] = OrderedDict()
        """The tower's output for each tile, least recently used first."""
        self._tiles: dict[bytes, list[Tile]] = {}
        """The patches of the latest step's images, whose other tiles the next step may need."""

    def forget(self) -> None:
        """Drops the tower's outputs, once its weights have changed."""
        self._features.clear()

    def tokens_of(self, step: ModelInput) -> ImageTokens:
        rows, parts, ends = list[int](), list[slice](), list[int]()
        offsets = [[0] * len(step.token_ids) for _ in range(2)]
        for sequence, span in zip(step.image_sequences, step.image_spans, strict=True):
            first_row, end = step.query_starts[sequence], step.seq_lens[sequence]
            start = step.positions[first_row]
            ends.append(min(end, span.end))
            parts.append(part := slice(max(start - span.start, 0), ends[-1] - span.start))
            for index in range(part.start, part.stop):
                rows.append(row := first_row + span.start + index - start)
                offsets[0][row], offsets[1][row] = divmod(index, span.width)
        each = zip(self._encode(step.image_spans), parts, strict=False)
        pieces = [[feature[part] for feature in features] for features, part in each]
        upload = partial(self._device.upload, dtype=torch.int32)
        starts = [0, *accumulate(part.stop - part.start for part in parts)]
        return ImageTokens(
            rows=upload(rows, dtype=torch.int64),
            features=[torch.cat(feature) for feature in zip(*pieces, strict=True)],
            grid_offsets=upload(offsets),
            spans=ops.AttentionMetadata(upload(starts), upload(ends), starts, ends),
            sequences=upload(step.image_sequences, dtype=torch.int64),
        )

    def _encode(self, spans: Sequence[ImageSpan]) -> list[list[Tensor]]:
        if self._tower is None:
            return []
        digests, keys = {span.image.digest for span in spans}, {span.key for span in spans}
        self._tiles = {digest: self._tiles[digest] for digest in digests & self._tiles.keys()}
        for span in spans:
            if span.key not in self._features:
                tile = self._tiles_of(span)[span.tile]
                patches = tile.patches.to(self._device.torch_device, self._dtype)
                # Copies, since a kernel's output may lie in a larger block of memory.
                outputs = self._tower(tile._replace(patches=patches))
                self._features[span.key] = [output.clone() for output in outputs]
            self._features.move_to_end(span.key)
        size = sum(one.nbytes for features in self._features.values() for one in features)
        # This step's stay whatever their size, since the next chunk of a prompt may need them.
        while size > IMAGE_CACHE_BYTES and len(self._features) > len(keys):
            size -= sum(one.nbytes for one in self._features.popitem(last=False)[1])
        return [self._features[span.key] for span in spans]

    def _tiles_of(self, span: ImageSpan) -> list[Tile]:
        image = span.image
        tiles = image.tiles or self._tiles.get(image.digest)
        tiles = tiles or self._processor.process(decode(image.content, self._max_pixels))[0]
        self._tiles[image.digest], image.tiles = tiles, None
        return tiles
