"""Reads what `torch.save` wrote, as a zip archive or in the legacy format that came before it.

`torch.load(weights_only=True)` parses the file, and gives each tensor's dtype, shape and strides.
This module then finds the values in the file and maps them one tensor at a time, because using
torch's own tensors nearly doubles the peak memory of a load. With `mmap=True`, torch keeps one
mapping of the whole archive, in which every page that was read stays resident. It cannot map the
legacy format at all, and copies that into anonymous memory.
"""

import io
import logging
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.torch_version import TorchVersion

from polyrail.errors import ModelError
from polyrail.models.checkpoints.stored import DAMAGED, StoredTensor, map_tensor
from polyrail.models.files import blaming, get_again, read_start, reading

logger = logging.getLogger(__name__)

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
ADVICE = "Use the model's safetensors release, or save its state_dict() again with torch.save."

Offsets = dict[int, int]
"""Maps each storage's address in memory to the offset of its values in the file."""


def scan(path: Path) -> dict[str, StoredTensor]:
    start = read_start(path)
    with blaming(path, DAMAGED), reading(path):
        if start.startswith(ZIP_MAGIC):
            content, offsets = _scan_zip(path)
        elif LEGACY_MAGIC.startswith(start[: len(LEGACY_MAGIC)]):
            content, offsets = _scan_legacy(path)
        elif start[257:262] == b"ustar":
            # Before torch 2.6, weights_only let this format run code (CVE-2025-32434).
            raise ModelError(f"{path} is a tar archive, which is not safe to load. {ADVICE}")
        else:
            raise ModelError(
                f"{path} is not a file that torch.save writes by default. {get_again(path)}"
            )
        entries = content.items() if isinstance(content, dict) else ()
        stored = {
            name: _locate(path, name, value, offsets)
            for name, value in entries
            if isinstance(name, str) and isinstance(value, Tensor)
        }
    if not stored:
        raise ModelError(f"{path} holds no named tensors at its top level. {ADVICE}")
    return stored


def _scan_zip(path: Path) -> tuple[object, Offsets]:
    places = []
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            name = record.filename.partition("/")[2]
            if name == "byteorder" and archive.read(record) != b"little":
                raise ModelError(f"{path} holds big-endian values. {ADVICE}")
            if name.startswith("data/") and record.file_size:
                if record.compress_type != zipfile.ZIP_STORED:
                    raise ModelError(f"{path} was compressed after it was saved. {ADVICE}")
                # A record's header ends with the lengths of the two fields before its content.
                file.seek(record.header_offset + 26)
                fields = sum(struct.unpack("<HH", file.read(4)))
                places.append((file.tell() + fields, record.file_size))

    # Before torch 2.6, weights_only let TorchScript run code too. The check uses torch's own zip
    # reader, because a crafted archive can show different names to different readers.
    if "constants.pkl" in torch.PyTorchFileReader(str(path)).get_all_records():
        raise ModelError(f"{path} is a TorchScript program, which is never run. {ADVICE}")
    content, storages = _load(path, str(path))
    # The storages are slices of one mapping, so their order in memory is their order in the file.
    mapped = sorted((one.data_ptr(), one.nbytes()) for one in storages if one.nbytes())
    places.sort()
    if [size for _, size in mapped] != [size for _, size in places]:
        raise ValueError("its records are not of the sizes that it states")
    return content, {at: offset for (at, _), (offset, _) in zip(mapped, places, strict=True)}


def _scan_legacy(path: Path) -> tuple[object, Offsets]:
    """Scans the legacy format, which is five pickles followed by the storages.

    The pickles hold a magic number, a version, facts about the host, the content, and the storages'
    keys. The storages come in the order of the keys, each after eight bytes that give its length.
    """
    with path.open("rb") as file:
        *_, mentioned = [_strings_of_next_pickle(file) for _ in range(4)]
        head_size = file.tell()
        keys = _strings_of_next_pickle(file)
        offset = file.tell()
        file.seek(0)
        head = file.read(head_size)

    # With an empty list of keys, torch allocates each storage at its first mention but reads no
    # values. With a buffer in place of a file, it never tries the unsafe tar format.
    content, storages = _load(path, io.BytesIO(head + pickle.dumps([], protocol=2)))
    by_key = dict(zip((one for one in mentioned if one in keys), storages, strict=True))
    offsets = {}
    for key in keys:
        offsets[by_key[key].data_ptr()] = offset + 8
        offset += 8 + by_key[key].nbytes()
    if offset != path.stat().st_size:
        raise ValueError(f"it should have {offset} bytes")
    return content, offsets


def _strings_of_next_pickle(file: io.BufferedReader) -> dict[str, None]:
    """Lists the next pickle's strings in order of first mention, without running the pickle."""
    return {value: None for _, value, _ in pickletools.genops(file) if isinstance(value, str)}


def _load(path: Path, source: str | io.BytesIO) -> tuple[object, list[UntypedStorage]]:
    """The file's content, and its storages in the order in which torch made them."""
    _warn_if_vulnerable(str(torch.__version__))
    storages = []

    def keep_on_host(storage: Any, device: str) -> Any:
        storages.append(storage)
        return storage

    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(
                source, keep_on_host, weights_only=True, mmap=isinstance(source, str)
            )
    except pickle.UnpicklingError as error:
        # torch's own message advises turning the protection off.
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ModelError(
                f"{path} names {named[1]}, which is no part of a tensor. Code in a checkpoint is "
                f"never run. {ADVICE}"
            ) from None
        raise ModelError(
            f"{path} is damaged, or holds more than torch's weights_only loader reads. {ADVICE}"
        ) from None
    return content, storages


@cache
def _warn_if_vulnerable(version: str) -> None:
    if TorchVersion(version) < "2.10":
        logger.warning(
            "A crafted .bin file can corrupt memory in torch %s (CVE-2026-24747, fixed in 2.10). "
            "Prefer safetensors for a model whose source you do not trust.",
            version,
        )


def _locate(path: Path, name: str, tensor: Tensor, offsets: Offsets) -> StoredTensor:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_neg():
        raise ModelError(f"{path} does not hold the values of {name!r} as a dense array. {ADVICE}")
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
    if not tensor.numel():
        return StoredTensor(shape, dtype, partial(map_tensor, path, 0, shape, strides, dtype))
    start = offsets[tensor.untyped_storage().data_ptr()] + tensor.storage_offset() * dtype.itemsize
    return StoredTensor(shape, dtype, partial(map_tensor, path, int(start), shape, strides, dtype))
