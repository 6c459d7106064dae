"""Megatron's indexed data sets: token ids end to end in a .bin, and their bounds in an .idx."""

import struct
from pathlib import Path

import numpy as np

from polyrail.errors import OptionError
from polyrail.train.data.examples import Ids

HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the ids' type, and the counts of sequences and of document bounds."""
MAGIC = b"MMIDIDX\0\0"
DTYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2", "<u4", "<u8"), 1))
ADVICE = "Write the data again with Megatron's preprocess_data.py, in its mmap form."


def is_indexed(path: Path) -> bool:
    """Whether `path` is the .bin file, the .idx file, or the prefix that they share."""
    return path.suffix in (".bin", ".idx") or (not path.exists() and _file(path, ".idx").exists())


def read(path: Path) -> tuple[Ids, Ids]:
    """Returns the memory-mapped token ids, and the offset of each document."""
    index, data = _file(path, ".idx"), _file(path, ".bin")
    content = index.read_bytes()
    if len(content) < HEADER.size or not content.startswith(MAGIC):
        raise OptionError(f"{index} does not start as a Megatron index does. {ADVICE}")
    _, version, code, sequences, bounds = HEADER.unpack_from(content)
    if version != 1 or code not in DTYPES:
        raise OptionError(f"{index} has the unknown version {version} or type {code}. {ADVICE}")
    if len(content) < HEADER.size + 12 * sequences + 8 * bounds:
        raise OptionError(f"{index} is truncated. {ADVICE}")
    dtype = np.dtype(DTYPES[code])
    lengths = np.frombuffer(content, "<i4", sequences, HEADER.size)
    offsets = np.frombuffer(content, "<i8", sequences, HEADER.size + 4 * sequences)
    firsts = np.frombuffer(content, "<i8", bounds, HEADER.size + 12 * sequences)
    edges = np.append(0, lengths.cumsum(dtype=np.int64))
    in_order = (lengths >= 0).all() and (np.diff(firsts, prepend=0, append=sequences) >= 0).all()
    if not in_order or not np.array_equal(offsets, edges[:-1] * dtype.itemsize):
        raise OptionError(f"{index} is damaged: its sequences do not lie end to end. {ADVICE}")
    if (size := data.stat().st_size) != (expected := int(edges[-1]) * dtype.itemsize):
        raise OptionError(
            f"{data} has {size:,} bytes, and {index} describes {expected:,}. {ADVICE}"
        )
    ids = np.memmap(data, dtype, "r") if size else np.empty(0, dtype)
    return ids, edges[firsts[firsts < sequences]]


def _file(path: Path, suffix: str) -> Path:
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    return Path(f"{prefix}{suffix}")
