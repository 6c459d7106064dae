"""Reads what `torch.save` wrote, as a zip archive or in the plain format that came before it.

torch's `weights_only` loader gives each tensor's type, shape and strides, but touches no values.
This module finds where those lie in the file, and maps them one tensor at a time.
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
from polyrail.models.checkpoints.stored import DAMAGED, Stored, mapped
from polyrail.models.files import blaming, get_again, read_start, reading

logger = logging.getLogger(__name__)

ZIP_MAGIC = b"PK\x03\x04"
PLAIN_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
CURE = "Use the model's safetensors release, or save its state_dict() again with torch.save."

Offsets = dict[int, int]
"""Where each storage starts in the file, by its address in memory."""


def scan(path: Path) -> dict[str, Stored]:
    start = read_start(path)
    with blaming(path, DAMAGED), reading(path):
        if start.startswith(ZIP_MAGIC):
            content, offsets = _scan_zip(path)
        elif PLAIN_MAGIC.startswith(start[: len(PLAIN_MAGIC)]):
            content, offsets = _scan_plain(path)
        elif start[257:262] == b"ustar":
            # Before torch 2.6, weights_only let this format run code (CVE-2025-32434).
            raise ModelError(f"{path} is a tar archive, which is not safe to load. {CURE}")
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
        raise ModelError(f"{path} holds no named tensors at its top level. {CURE}")
    return stored


def _scan_zip(path: Path) -> tuple[object, Offsets]:
    places = []
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            name = record.filename.partition("/")[2]
            if name == "byteorder" and archive.read(record) != b"little":
                raise ModelError(f"{path} holds big-endian values. {CURE}")
            if name.startswith("data/") and record.file_size:
                if record.compress_type != zipfile.ZIP_STORED:
                    raise ModelError(f"{path} was compressed after it was saved. {CURE}")
                # A record's header ends with the lengths of the two fields before its content.
                file.seek(record.header_offset + 26)
                fields = sum(struct.unpack("<HH", file.read(4)))
                places.append((file.tell() + fields, record.file_size))

    # Before torch 2.6, weights_only let this format run code too. torch's own zip reader is asked,
    # since a crafted archive can show another reader other names.
    if "constants.pkl" in torch.PyTorchFileReader(str(path)).get_all_records():
        raise ModelError(f"{path} is a TorchScript program, which is never run. {CURE}")
    content, storages = _load(path, str(path))
    # They are slices of one mapping, so their order in memory is their order in the file.
    mapped = sorted((one.data_ptr(), one.nbytes()) for one in storages if one.nbytes())
    places.sort()
    if [size for _, size in mapped] != [size for _, size in places]:
        raise ValueError("its records are not of the sizes that it states")
    return content, {at: offset for (at, _), (offset, _) in zip(mapped, places, strict=True)}


def _scan_plain(path: Path) -> tuple[object, Offsets]:
    """Five pickles: a magic number, a version, the host, the content, and the storages' keys.

    The storages follow in the order of the keys, each after eight bytes of length.
    """
    with path.open("rb") as file:
        *_, mentioned = [_strings_of_next_pickle(file) for _ in range(4)]
        head_size = file.tell()
        keys = _strings_of_next_pickle(file)
        offset = file.tell()
        file.seek(0)
        head = file.read(head_size)

    # Given no keys, torch allocates each storage at its first mention and never fills it.
    # Given no real file, it does not try the tar format, whatever else these bytes could be.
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
    """In order of first mention. The pickle is parsed, not run."""
    return {value: None for _, value, _ in pickletools.genops(file) if isinstance(value, str)}


def _load(path: Path, source: str | io.BytesIO) -> tuple[object, list[UntypedStorage]]:
    """The file's content, and its storages in the order in which torch made them."""
    _warn_if_flawed(str(torch.__version__))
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
                f"never run. {CURE}"
            ) from None
        raise ModelError(
            f"{path} is damaged, or holds more than torch's weights_only loader reads. {CURE}"
        ) from None
    return content, storages


@cache
def _warn_if_flawed(version: str) -> None:
    if TorchVersion(version) < "2.10":
        logger.warning(
            "A crafted .bin file can corrupt memory in torch %s (CVE-2026-24747, fixed in 2.10). "
            "Prefer safetensors for a model whose source you do not trust.",
            version,
        )


def _locate(path: Path, name: str, tensor: Tensor, offsets: Offsets) -> Stored:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_neg():
        raise ModelError(f"{path} does not hold the values of {name!r} as a dense array. {CURE}")
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
    if not tensor.numel():
        return Stored(shape, dtype, partial(mapped, path, 0, shape, strides, dtype))
    start = offsets[tensor.untyped_storage().data_ptr()] + tensor.storage_offset() * dtype.itemsize
    return Stored(shape, dtype, partial(mapped, path, int(start), shape, strides, dtype))
