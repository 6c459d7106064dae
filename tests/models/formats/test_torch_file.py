"""Reading what torch.save wrote, in both of its formats, and running none of it."""

import io
import json
import os
import pickle
import tarfile
import zipfile

import psutil
import pytest
import torch
from safetensors.torch import save_file

from polyrail.models.checkpoints import torch_file
from polyrail.models.checkpoints.checkpoint import WEIGHTS, Checkpoint
from tests.models.formats.support import POINTER, MakesFolder, assert_holds, complaint

BIN = "pytorch_model.bin"


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def save(content, name=BIN):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=request.param == "zip")
        return tmp_path / name

    return save


@pytest.fixture
def shard(save, tmp_path):
    """The second of two."""
    save({"a": torch.ones(8, 8)}, "1.bin")
    places = {"a": "1.bin", "b": "2.bin"}
    (tmp_path / f"{BIN}.index.json").write_text(json.dumps({"weight_map": places}))
    return save({"b": torch.arange(4096.0)}, "2.bin")


@pytest.fixture
def no_loading(monkeypatch):
    """What torch 2.5 would run must not reach torch, whose later releases refuse it themselves."""
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("torch got the file"))


def repack(path, compression=zipfile.ZIP_STORED, **changes):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in reversed((records | changes).items()):
            archive.writestr(f"archive/{name}", content)


def test_every_kind_of_tensor(save, tmp_path):
    draw = torch.Generator().manual_seed(0)
    base = torch.randn(70, 50, generator=draw)
    tensors = {f"layer.{i}": torch.randn(3, 5, generator=draw) for i in range(12)} | {
        "mask": torch.tensor([True, False, True]),
        "bfloat16": torch.randn(99, 101, generator=draw).bfloat16(),
        "float16": torch.randn(7, generator=draw).half(),
        "ids": torch.arange(9).expand(2, 9),
        "scalar": torch.tensor(-1e4),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(4, generator=draw)),
        "base": base,
        "tied": base,
        "transposed": base.T,
        "window": base[41:60:2, 3:9],
    }
    save(tensors | {"step": 3, "note": "0", "extra": None, "state": {"inner": torch.ones(2)}})
    assert_holds(Checkpoint(tmp_path), tensors)


def test_a_modules_state(save, tmp_path):
    state = torch.nn.TransformerEncoderLayer(8, 2, 16).half().state_dict()
    save(state)
    checkpoint = Checkpoint(tmp_path)
    assert_holds(checkpoint, state)
    assert checkpoint.dtype == torch.float16


def test_weights_saved_from_an_accelerator(save, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert b"cuda:3" in save({"a": torch.arange(4.0)}).read_bytes()
    assert_holds(Checkpoint(tmp_path), {"a": torch.arange(4.0)})


def test_shards(shard, tmp_path):
    assert_holds(Checkpoint(tmp_path), {"a": torch.ones(8, 8), "b": torch.arange(4096.0)})


def test_safetensors_win(tmp_path):
    (tmp_path / BIN).write_bytes(POINTER)
    save_file({"a": torch.ones(2)}, tmp_path / WEIGHTS)
    assert_holds(Checkpoint(tmp_path), {"a": torch.ones(2)})


def test_a_dropped_tensor_leaves_nothing_resident(save, tmp_path):
    path = save({str(i): torch.ones(2**21) for i in range(12)})
    process = psutil.Process()
    before = process.memory_info().rss
    checkpoint = Checkpoint(tmp_path)
    for name in checkpoint.shapes:
        assert checkpoint.read(name).sum() == 2**21
    assert process.memory_info().rss - before < path.stat().st_size / 4


def test_editing_a_tensor_changes_neither_the_file_nor_its_twin(save, tmp_path):
    tensors = dict.fromkeys("ab", torch.ones(8))
    save(tensors)
    checkpoint = Checkpoint(tmp_path)
    checkpoint.read("a").zero_()
    assert_holds(checkpoint, tensors)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: POINTER, "is a Git LFS pointer"),
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: data[:200], "is truncated"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"<!DOCTYPE html><p>Sign in", "is not a file that torch.save writes"),
    ],
    ids=["pointer", "empty", "in magic", "in pickle", "half", "last byte", "web page"],
)
def test_a_spoilt_file_fails_at_once(shard, tmp_path, spoil, cause):
    shard.write_bytes(spoil(shard.read_bytes()))
    assert f"{shard} {cause}" in complaint(Checkpoint, tmp_path)


def test_a_missing_shard(shard, tmp_path):
    shard.unlink()
    assert f"{shard} is missing" in complaint(Checkpoint, tmp_path)


def test_a_file_that_shrinks_after_the_check(shard, tmp_path):
    checkpoint = Checkpoint(tmp_path)
    os.truncate(shard, 5000)
    assert f"{shard} is truncated" in complaint(checkpoint.read, "b")


def test_code_is_refused_by_name(save, tmp_path):
    path = save({"a": torch.ones(2), "b": MakesFolder(tmp_path / "ran")})
    message = complaint(Checkpoint, tmp_path)
    assert f"{path} names os.makedirs" in message
    assert "weights_only" not in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [{"model": {"a": torch.ones(2)}}, [torch.ones(2)]])
def test_something_other_than_a_state(save, tmp_path, content):
    assert f"{save(content)} holds no named tensors" in complaint(Checkpoint, tmp_path)


def test_a_tensor_without_values(save, tmp_path):
    save({"a": torch.ones(2, device="meta")})
    assert "does not hold the values of 'a'" in complaint(Checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("member", "cause"),
    [("storages", "is a tar archive"), (torch_file.LEGACY_MAGIC.decode("latin1"), "is truncated")],
    ids=["as written", "starting like the legacy format"],
)
def test_a_tar_archive_never_reaches_torch(tmp_path, no_loading, member, cause):
    content = pickle.dumps(MakesFolder(tmp_path / "ran"))
    header = tarfile.TarInfo(member)
    header.size = len(content)
    with tarfile.open(tmp_path / BIN, "w", format=tarfile.GNU_FORMAT, encoding="latin1") as archive:
        archive.addfile(header, io.BytesIO(content))
    assert f"{BIN} {cause}" in complaint(Checkpoint, tmp_path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_never_reaches_torch(tmp_path, no_loading):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / BIN))
    assert f"{BIN} is a TorchScript program" in complaint(Checkpoint, tmp_path)


def test_an_archive_in_another_order_and_alignment(tmp_path):
    tensors = {str(i): torch.arange(5.0) + i for i in range(4)}
    torch.save(tensors, tmp_path / BIN)
    repack(tmp_path / BIN)
    assert_holds(Checkpoint(tmp_path), tensors)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "was compressed"),
        ({"byteorder": b"big"}, "holds big-endian values"),
        ({"data/0": bytes(8)}, "is truncated or damaged"),
    ],
)
def test_an_archive_that_would_map_to_wrong_values(tmp_path, changes, cause):
    torch.save({"a": torch.ones(8)}, tmp_path / BIN)
    repack(tmp_path / BIN, **changes)
    assert f"{BIN} {cause}" in complaint(Checkpoint, tmp_path)


@pytest.mark.parametrize(("version", "count"), [("2.9.1+cpu", 1), ("2.10.0", 0)])
def test_a_flawed_torch_is_pointed_out_once(shard, tmp_path, monkeypatch, caplog, version, count):
    torch_file._warn_if_vulnerable.cache_clear()
    monkeypatch.setattr(torch, "__version__", version)
    Checkpoint(tmp_path)
    assert caplog.text.count("CVE-2026-24747") == count
