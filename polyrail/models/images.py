"""An image on its way through the engine: its file, its place in a prompt, and its patches."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # A tokenizer imports this module, and needs no torch.
    from torch import Tensor


class Tile(NamedTuple):
    """A part of an image that the vision tower reads by itself. Many models have only one."""

    patches: "Tensor"
    """[rows * columns, values in a patch], in the order in which the tower takes them."""
    rows: int
    columns: int


@dataclass(eq=False)
class ImageFile:
    """A waiting request holds the file, because the patches can be a thousand times as large."""

    content: bytes = field(repr=False)
    tiles: list[Tile] | None = field(default=None, repr=False)
    """The patches too, if there was memory to spare for them."""

    def __post_init__(self) -> None:
        self.digest = blake2b(self.content, digest_size=16).digest()


class ImageSpan(NamedTuple):
    """The tokens of a prompt whose embeddings the tower computes from one tile."""

    start: int
    end: int
    image: ImageFile
    tile: int
    width: int
    """The tokens form a grid, row by row, with this many in a row."""

    @property
    def key(self) -> bytes:
        """Identifies the tile's pixels."""
        return self.image.digest + self.tile.to_bytes(4)


def spans_within(spans: Iterable[ImageSpan], start: int, end: int) -> list[ImageSpan]:
    """The spans that have a token between two positions."""
    return [span for span in spans if span.start < end and start < span.end]


def spans_as_json(spans: Sequence[ImageSpan]) -> dict[str, Any]:
    """For other ranks. Each file is sent once, however many tiles it has."""
    files = {span.image.digest.hex(): span.image.content for span in spans}
    return {
        "files": {name: b64encode(content).decode() for name, content in files.items()},
        "spans": [span._asdict() | {"image": span.image.digest.hex()} for span in spans],
    }


def spans_from_json(sent: Mapping[str, Any]) -> tuple[ImageSpan, ...]:
    files = {name: ImageFile(b64decode(content)) for name, content in sent["files"].items()}
    return tuple(ImageSpan(**span | {"image": files[span["image"]]}) for span in sent["spans"])
