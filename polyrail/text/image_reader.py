"""Reads a conversation's images, and gives each its tokens in the prompt."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

from PIL import Image

from polyrail.errors import RequestError
from polyrail.models.images import ImageFile, ImageSpan
from polyrail.models.vision.decoding import as_file, decode
from polyrail.text.image_sources import read_image_file

if TYPE_CHECKING:
    from polyrail.models.vision.processing import ImageLayout, ImageProcessor

KEPT_PATCH_BYTES = 512 * 2**20
"""Requests keep this much of their patches for the tower. Other images are decoded again."""
REMEMBERED_IMAGES = 1024
NO_PLACE = (
    "The chat template has no place for an image. Give another chat_template, or leave the images "
    "out."
)


class PromptImage(NamedTuple):
    file: ImageFile
    layout: "ImageLayout"


class NoImages(NamedTuple):
    reason: str

    def check_count(self, count: int) -> None:
        if count:
            raise RequestError(f"This model cannot read images: {self.reason}. Leave them out.")


class ImageReader:
    """Any thread may use it."""

    def __init__(
        self, processor: "ImageProcessor", image_token_id: int, max_images: int, max_pixels: int
    ) -> None:
        self.placeholder, self.image_token = processor.placeholder, processor.image_token
        self._processor, self._image_token_id = processor, image_token_id
        self._max_images, self._max_pixels = max_images, max_pixels
        self._layouts: OrderedDict[bytes, ImageLayout] = OrderedDict()
        """With these, a later turn of a conversation need not decode its earlier images."""
        self._with_patches: WeakSet[ImageFile] = WeakSet()
        # One image is decoded at a time, since each can take hundreds of megabytes.
        self._lock = threading.Lock()

    def check_count(self, count: int) -> None:
        if count > self._max_images:
            raise RequestError(
                f"The conversation has {count} images, and max_images is {self._max_images}. "
                "Send fewer."
            )

    def read(self, sources: Sequence[object]) -> list[PromptImage]:
        self.check_count(len(sources))
        images = []
        for number, source in enumerate(sources, 1):
            try:
                images.append(self._read(source))
            except RequestError as error:
                where = f"Image {number} of {len(sources)}: " if len(sources) > 1 else ""
                raise RequestError(f"{where}{error}") from None
        return images

    def expand(self, prompt: str, images: Sequence[PromptImage]) -> str:
        """Replaces the chat template's placeholders with the images' own text."""
        first, *others = prompt.split(self.placeholder, len(images))
        if len(others) < len(images):
            raise RequestError(NO_PLACE)
        pairs = zip(images, others, strict=True)
        return first + "".join(image.layout.text + text for image, text in pairs)

    def find_spans(self, ids: list[int], images: Sequence[PromptImage]) -> tuple[ImageSpan, ...]:
        runs, position = [], 0
        for token, run in groupby(ids):
            start, position = position, position + sum(1 for _ in run)
            if token == self._image_token_id:
                runs.append((start, position))
        tiles = [(one.file, *tile) for one in images for tile in enumerate(one.layout.grids)]
        if [end - start for start, end in runs] != [rows * width for *_, (rows, width) in tiles]:
            raise RequestError(
                f"The prompt has other {self.image_token} tokens than those of its images. Remove "
                "that token from the messages, or give another chat_template."
            )
        pairs = zip(runs, tiles, strict=True)
        return tuple(ImageSpan(*run, file, index, grid[1]) for run, (file, index, grid) in pairs)

    def _read(self, source: object) -> PromptImage:
        if isinstance(source, Image.Image):
            file = ImageFile(as_file(source, self._max_pixels))
        else:
            file = ImageFile(read_image_file(source))
        with self._lock:
            if (layout := self._layouts.pop(file.digest, None)) is None:
                tiles, layout = self._processor.process(decode(file.content, self._max_pixels))
                kept = [tile for other in self._with_patches for tile in other.tiles or ()]
                if sum(tile.patches.nbytes for tile in (*kept, *tiles)) <= KEPT_PATCH_BYTES:
                    file.tiles = tiles
                    self._with_patches.add(file)
            self._layouts[file.digest] = layout
            if len(self._layouts) > REMEMBERED_IMAGES:
                self._layouts.popitem(last=False)
        return PromptImage(file, layout)
