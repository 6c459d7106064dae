"""Reads a GGUF file's metadata and its list of tensors.

The gguf package's own reader takes seconds for a vocabulary, and believes any count that a damaged
header states. This one checks each count against the bytes that are left.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
from gguf.constants import GGUFValueType as ValueType

from polyrail.errors import ModelError
from polyrail.models.checkpoints.stored import DAMAGED
from polyrail.models.files import get_again, read_start, reading

MAGIC, VERSIONS = b"GGUF", (2, 3)
MAX_HEADER_BYTES, MAX_VALUES, MAX_DIMENSIONS = 128 * 2**20, 4 * 10**6, 4
"""A vocabulary of 262,144 tokens takes about 16 MB, and a million values."""
NUMBERS = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}
LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    path: Path
    start: int
    """The offset of its first byte in the file."""
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    if not read_start(path).startswith(MAGIC):
        raise ModelError(f"{path} is not a GGUF file. {get_again(path)}")
    with (
        reading(path),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return _Parser(path, content).header()


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._at = path, content, len(MAGIC)
        self._end, self._values_left = min(len(content), MAX_HEADER_BYTES), MAX_VALUES

    def header(self) -> Header:
        if (version := self._number("I")) not in VERSIONS:
            found = "big-endian GGUF" if version % 2**16 == 0 else f"GGUF version {version}"
            raise ModelError(
                f"{self._path} is {found}, and Polyrail reads little-endian versions 2 and 3. "
                "Convert the model again."
            )
        num_tensors, num_entries = self._count(each_takes=32), self._count(each_takes=13)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_entries)}
        tensors = {self._string(): self._tensor() for _ in range(num_tensors)}
        if (len(metadata), len(tensors)) != (num_entries, num_tensors):
            raise self._damaged("it has a name twice")
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise self._damaged("its alignment is not a positive integer")
        first = self._at + -self._at % alignment
        tensors = {name: one._replace(start=first + one.start) for name, one in tensors.items()}
        taken = first
        for name, one in sorted(tensors.items(), key=lambda entry: entry[1].start):
            if one.start < taken:
                raise self._damaged(f"the tensor {name!r:.80} overlaps another")
            if (taken := one.start + one.num_rows * one.row_bytes) > len(self._content):
                raise self._damaged(f"it ends before the tensor {name!r:.80} does")
        return Header(metadata, tensors)

    def _tensor(self) -> TensorInfo:
        if not 0 < (dimensions := self._number("I")) <= MAX_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions} dimensions")
        shape, number = self._numbers("Q", dimensions)[::-1], self._number("I")
        if number not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{self._path} has a tensor of the unknown type {number}. Use another quantisation "
                "of the model, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"a tensor of the type {kind.name} has the shape {list(shape)}")
        return TensorInfo(self._path, self._number("Q"), shape, kind)

    def _value(self, kind: int) -> Any:
        if kind == ValueType.STRING:
            return self._string()
        if kind != ValueType.ARRAY:
            return self._number(self._letter(kind))
        if (kind := self._number("I")) == ValueType.STRING:
            return [self._string() for _ in range(self._count(each_takes=LENGTH.size))]
        return list(self._numbers(self._letter(kind), self._count(each_takes=1)))

    def _letter(self, kind: Any) -> str:
        if kind not in NUMBERS:
            raise self._damaged(f"it has a value of the unknown type {kind}")
        return NUMBERS[kind]

    def _count(self, each_takes: int) -> int:
        count: int = self._number("Q")
        self._values_left -= count
        if self._values_left < 0 or count * each_takes > self._end - self._at:
            raise self._damaged(f"its header counts {count:,} entries, which it cannot hold")
        return count

    def _string(self) -> str:
        [length] = LENGTH.unpack(self._take(LENGTH.size))
        return self._take(length).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        return self._numbers(letter, 1)[0]

    def _numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{letter}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            raise self._damaged("its header goes on past its end")
        return self._content[start : self._at]

    def _damaged(self, why: str) -> ModelError:
        return ModelError(f"{self._path} {DAMAGED}: {why}. {get_again(self._path)}")
