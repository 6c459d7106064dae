"""Reading sound checkpoints, and naming what is wrong with the others."""

import errno
import json
import os
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail.models.checkpoints.checkpoint import INDEX, WEIGHTS, Checkpoint
from tests.models.formats.support import POINTER, complaint
from tests.tiny import write_tiny

SHARD = "two.safetensors"


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": torch.ones(8, 8)}, tmp_path / "one.safetensors")
    save_file({"b": torch.ones(8, 8), "c": torch.ones(8)}, tmp_path / SHARD)
    write_index(tmp_path, {"a": "one.safetensors", "b": SHARD, "c": SHARD})
    return tmp_path


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(("shards", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_reads_what_transformers_wrote(tmp_path, shards, dtype):
    files = list(write_tiny(tmp_path, shards=shards, dtype=dtype).glob("*.safetensors"))
    assert len(files) == shards
    stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.dtype == dtype
    assert checkpoint.shapes == {name: tuple(tensor.shape) for name, tensor in stored.items()}
    for name, tensor in stored.items():
        torch.testing.assert_close(checkpoint.read(name), tensor, rtol=0, atol=0)


def test_dtype_is_the_floating_type_with_the_most_bytes(tmp_path):
    tensors = {f"norm{i}": torch.ones(4) for i in range(5)} | {
        "weight": torch.ones(100, dtype=torch.float16),
        "packed": torch.ones(1000, dtype=torch.int32),
        "scalar": torch.tensor(1.0),
    }
    save_file(tensors, tmp_path / WEIGHTS)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.dtype == torch.float16
    assert checkpoint.shapes["scalar"] == ()
    assert checkpoint.read("packed").dtype == torch.int32


def test_a_dropped_tensor_leaves_nothing_resident(tmp_path):
    save_file({str(i): torch.ones(2**21) for i in range(12)}, tmp_path / WEIGHTS)
    process = psutil.Process()
    before = process.memory_info().rss
    checkpoint = Checkpoint(tmp_path)
    for name in checkpoint.shapes:
        assert checkpoint.read(name).sum() == 2**21
    assert process.memory_info().rss - before < (tmp_path / WEIGHTS).stat().st_size / 4


def test_editing_a_tensor_leaves_the_file_alone(sharded):
    checkpoint = Checkpoint(sharded)
    checkpoint.read("a").zero_()
    assert checkpoint.read("a").sum() == 64


def test_the_index_decides_between_two_copies_of_a_tensor(sharded):
    save_file({"a": torch.ones(8), "b": torch.zeros(2)}, sharded / "one.safetensors")
    save_file({"a": torch.zeros(2), "b": torch.ones(8), "c": torch.ones(8)}, sharded / SHARD)
    checkpoint = Checkpoint(sharded)
    assert checkpoint.read("a").sum() == checkpoint.read("b").sum() == 8


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "has no weights"),
        (["training_args.bin"], "has no weights"),
        (["pytorch_model-00001-of-00002.bin"], "nor pytorch_model.bin.index.json"),
        (["q4.gguf"], "does not read (q4.gguf)"),
        (["model-00001-of-00002.safetensors"], "Download the index"),
    ],
)
def test_no_weights(tmp_path, files, cause):
    for name in files:
        (tmp_path / name).touch()
    message = complaint(Checkpoint, tmp_path)
    assert str(tmp_path) in message
    assert cause in message


@pytest.mark.parametrize("name", [WEIGHTS, SHARD])
@pytest.mark.parametrize(
    ("spoil", "cause", "cure"),
    [
        (lambda data: POINTER, "is a Git LFS pointer", "git lfs pull"),
        (lambda data: b"", "is empty", "download"),
        (lambda data: data[:5], "is truncated", "download"),
        (lambda data: data[:20], "is truncated", "download"),
        (lambda data: data[: len(data) // 2], "is truncated", "download"),
        (lambda data: data[:-1], "is truncated", "download"),
        (lambda data: b"<!DOCTYPE html><p>Sign in", "is not a safetensors file", "download"),
    ],
    ids=["pointer", "empty", "in length", "in header", "half", "last byte", "web page"],
)
def test_a_spoilt_file_fails_at_once(sharded, name, spoil, cause, cure):
    (sharded / name).write_bytes(spoil((sharded / SHARD).read_bytes()))
    message = complaint(Checkpoint, sharded)
    assert f"{sharded / name} {cause}" in message
    assert cure in message


def test_a_missing_shard(sharded):
    (sharded / SHARD).unlink()
    assert f"{SHARD} is missing" in complaint(Checkpoint, sharded)


def test_a_shard_that_lacks_a_listed_tensor(sharded):
    save_file({"b": torch.ones(8, 8)}, sharded / SHARD)
    assert f"{SHARD} lacks the tensor 'c'" in complaint(Checkpoint, sharded)


def test_reading_an_absent_tensor(sharded):
    assert "lack the tensor 'lm_head.weight'" in complaint(
        Checkpoint(sharded).read, "lm_head.weight"
    )


def test_a_file_that_shrinks_after_the_check(sharded):
    checkpoint = Checkpoint(sharded)
    os.truncate(sharded / SHARD, 200)
    assert f"{SHARD} is truncated" in complaint(checkpoint.read, "b")


def test_links_are_followed_as_in_a_hub_cache(sharded, tmp_path_factory):
    blob = (sharded / SHARD).rename(tmp_path_factory.mktemp("blobs") / "0123")
    (sharded / SHARD).symlink_to(blob)
    assert Checkpoint(sharded).read("c").sum() == 8
    os.truncate(blob, 200)
    assert f"Delete {blob}" in complaint(Checkpoint, sharded)
    blob.unlink()
    assert f"{SHARD} is a link to {blob}, which does not exist" in complaint(Checkpoint, sharded)


def test_a_folder_in_a_files_place(tmp_path):
    (tmp_path / WEIGHTS).mkdir()
    assert f"{WEIGHTS} cannot be read (Is a directory)" in complaint(Checkpoint, tmp_path)


def test_an_unreadable_file(sharded, monkeypatch):
    # Not chmod, which does not stop root.
    def refuse(path, *args, **kwargs):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    (sharded / SHARD).rename(sharded / WEIGHTS)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        message = complaint(Checkpoint, sharded)
    assert f"{WEIGHTS} cannot be read (Permission denied)" in message


@pytest.mark.parametrize("place", ["../{name}/{shard}", "{folder}/{shard}", "..\\{shard}", ""])
def test_an_index_may_not_point_outside_the_folder(sharded, place):
    write_index(sharded, {"b": place.format(name=sharded.name, folder=sharded, shard=SHARD)})
    assert "not a file inside the model's folder" in complaint(Checkpoint, sharded)


@pytest.mark.parametrize("places", [None, {}, [SHARD], {"b": 2}])
def test_a_malformed_index(sharded, places):
    write_index(sharded, places)
    assert complaint(Checkpoint, sharded).startswith(str(sharded / INDEX))


def test_weights_without_a_floating_tensor(tmp_path):
    save_file({"ids": torch.arange(4)}, tmp_path / WEIGHTS)
    assert "hold no float32" in complaint(Checkpoint, tmp_path)
