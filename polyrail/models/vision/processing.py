"""Cuts an image into patches with transformers' Pillow processors, and spells its tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from polyrail.errors import ModelError, OptionError, RequestError, first_line, suggest
from polyrail.models.images import Tile
from polyrail.models.vision_tower import VisionTower

Grid = tuple[int, int]
"""A number of rows and a number of columns."""


class ImageLayout(NamedTuple):
    text: str
    """What takes the place of the chat template's placeholder."""
    grids: list[Grid]
    """The tokens of each tile, which are a run of the image token in the text."""


class ImageProcessor:
    """Any thread may use it."""

    class_name: ClassVar[str]
    placeholder: ClassVar[str]
    """What a chat template writes for an image."""
    image_token: ClassVar[str]

    def __init__(self, folder: Path, changes: Mapping[str, Any], tower: VisionTower) -> None:
        import transformers  # It takes seconds, which a model without images need not spend.

        self._patch_size, self._merge_size = tower.patch_size, tower.merge_size
        # The class without the suffix needs torchvision, in the releases that have both.
        kind = getattr(transformers, f"{self.class_name}Pil", None)
        kind = kind or getattr(transformers, self.class_name)
        known = kind.valid_kwargs.__annotations__
        if unknown := min(changes.keys() - known.keys(), default=None):
            raise OptionError(f"image_processor_kwargs has {unknown!r}. {suggest(unknown, known)}")
        try:
            stored = kind.get_image_processor_dict(folder, local_files_only=True)[0]
            self._processor = kind(**self._merged(stored, changes))
            if not all(map(tower.can_read, self.process(Image.new("RGB", (64, 64)))[0])):
                raise ValueError("its sizes are not those of the vision tower")
        except Exception as error:
            fault = OptionError if changes else ModelError
            where = "image_processor_kwargs" if changes else "The image processor's config"
            raise fault(f"{where} cannot be used ({first_line(error)}).") from error

    def process(self, image: Image.Image) -> tuple[list[Tile], ImageLayout]:
        try:
            tiles, text = self._cut(image)
        except ValueError as error:
            raise RequestError(f"The model cannot read this image: {first_line(error)}.") from None
        grids = [(one.rows // self._merge_size, one.columns // self._merge_size) for one in tiles]
        runs = [self.image_token * rows * columns for rows, columns in grids]
        return tiles, ImageLayout(text.format(*runs), grids)

    def _merged(self, stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        return {**stored, **changes}

    def _cut(self, image: Image.Image) -> tuple[list[Tile], str]:
        """Returns the tiles, and the image's text with `{}` for the tokens of each."""
        raise NotImplementedError

    def _square_tile(self, pixels: np.ndarray) -> Tile:
        size = self._patch_size
        rows, columns = pixels.shape[1] // size, pixels.shape[2] // size
        if rows % self._merge_size or columns % self._merge_size:
            raise ValueError(f"{rows} x {columns} patches do not make whole tokens")
        whole = torch.from_numpy(pixels)[:, : rows * size, : columns * size].float()
        patches = whole.reshape(3, rows, size, columns, size).permute(1, 3, 0, 2, 4)
        return Tile(patches.reshape(rows * columns, -1), rows, columns)


class Idefics3Processor(ImageProcessor):
    """A grid of tiles, and then the whole image scaled down to one more."""

    class_name, placeholder, image_token = "Idefics3ImageProcessor", "<image>", "<image>"

    def _cut(self, image: Image.Image) -> tuple[list[Tile], str]:
        result = self._processor([image], return_row_col_info=True, do_pad=False)
        edge, rows, columns = (
            "<fake_token_around_image>",
            result["rows"][0][0],
            result["cols"][0][0],
        )
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{{}}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        tiles = [self._square_tile(one) for one in result["pixel_values"][0]]
        return tiles, f"{grid}{edge}<global-img>{{}}{edge}"


class Gemma3Processor(ImageProcessor):
    """The whole image, and with pan and scan some crops of it too."""

    class_name = "Gemma3ImageProcessor"
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    PAN_AND_SCAN: ClassVar = {
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    def _merged(self, stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """transformers' processor overrules what a checkpoint stores about pan and scan."""
        return {**stored, "do_pan_and_scan": False, **self.PAN_AND_SCAN, **changes}

    def _cut(self, image: Image.Image) -> tuple[list[Tile], str]:
        tiles = [self._square_tile(one) for one in self._processor([image])["pixel_values"]]
        text = "\n\n<start_of_image>{}<end_of_image>\n\n"
        if crops := " ".join([text] * (len(tiles) - 1)):
            # The model was trained with these words.
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"  # noqa: E501
        return tiles, text


class QwenProcessor(ImageProcessor):
    class_name, placeholder, image_token = "Qwen2VLImageProcessor", "<|image_pad|>", "<|image_pad|>"

    def _merged(self, stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """The stored `min_pixels` and `max_pixels` would overrule a new `size`."""
        older = ("min_pixels", "max_pixels") if "size" in changes else ()
        return {key: value for key, value in stored.items() if key not in older} | dict(changes)

    def _cut(self, image: Image.Image) -> tuple[list[Tile], str]:
        result = self._processor([image])
        _, rows, columns = map(int, result["image_grid_thw"][0])
        return [Tile(torch.from_numpy(result["pixel_values"]), rows, columns)], "{}"
