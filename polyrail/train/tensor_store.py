"""Matrices in torch's distributed checkpoint. It can be read under any parallel layout."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from polyrail.errors import OptionError, first_line
from polyrail.train.param_shards import ParamShard

NamedShards = Iterable[tuple[str, ParamShard, Tensor]]
Pieces = dict[MetadataIndex, Tensor]


def write(folder: Path, shards: NamedShards) -> None:
    pieces: Pieces = {}
    full_shapes = {}
    for name, shard, values in shards:
        full_shapes[name] = torch.Size(shard.spec.whole)
        pieces |= {MetadataIndex(name, offset): values[rows] for offset, rows in shard.owned}
    with _failing(f"{folder} cannot be written", "Make room, and resume."):
        # Copying ahead would take streams of whichever accelerator torch finds first.
        files = FileSystemWriter(folder, per_thread_copy_ahead=0)
        save({}, storage_writer=files, planner=_Writer(pieces, full_shapes))


def read(folder: Path, shards: NamedShards) -> None:
    pieces = {
        MetadataIndex(name, offset): values[rows]
        for name, shard, values in shards
        for offset, rows in shard.pieces()
    }
    _read(folder, pieces)


def read_whole(folder: Path, shapes: dict[str, tuple[int, int]]) -> dict[str, Tensor]:
    tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
    _read(folder, {MetadataIndex(name, (0, 0)): values for name, values in tensors.items()})
    return tensors


def _read(folder: Path, pieces: Pieces) -> None:
    with _failing(f"{folder} cannot be read", "Delete it, to resume from the one before."):
        load({}, storage_reader=FileSystemReader(folder), planner=_Reader(pieces), no_dist=True)


def _chunk(index: MetadataIndex, values: Tensor) -> ChunkStorageMetadata:
    assert index.offset is not None
    return ChunkStorageMetadata(index.offset, values.shape)


class _Writer(DefaultSavePlanner):
    def __init__(self, pieces: Pieces, full_shapes: dict[str, torch.Size]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces, self._full_shapes = pieces, full_shapes

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, values in self._pieces.items():
            kind, whole = TensorProperties(values.dtype), self._full_shapes[index.fqn]
            data = TensorWriteData(_chunk(index, values), kind, whole)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index]


class _Reader(DefaultLoadPlanner):
    def __init__(self, pieces: Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for index, values in self._pieces.items():
            stored = self.metadata.state_dict_metadata[index.fqn]
            assert isinstance(stored, TensorStorageMetadata)
            items += create_read_items_for_chunk_list(index.fqn, stored, [_chunk(index, values)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index]


@contextmanager
def _failing(fault: str, advice: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            warnings.filterwarnings("ignore", "TypedStorage")  # torch 2.8 warns of its own code
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise OptionError(f"{fault} ({first_line(cause)}). {advice}") from None
