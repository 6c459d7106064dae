"""The output folder ends up with a whole checkpoint, or as it was."""

import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from polyrail.errors import DeviceError, ModelError, OptionError
from polyrail.export import folder
from polyrail.export.folder import staged_folder
from polyrail.quantize import job
from tests.quantize.support import quantize


def listing(path):
    return sorted(str(one.relative_to(path)) for one in path.rglob("*"))


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_shards_hold_what_one_file_does(tiny, tmp_path, monkeypatch):
    whole = quantize(tiny, tmp_path / "whole")
    monkeypatch.setattr(folder, "SHARD_BYTES", 90_000)
    (sharded := tmp_path / "sharded").mkdir()
    assert quantize(tiny, sharded) == whole

    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    shards = sorted(set(index["weight_map"].values()))
    assert shards == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert index["metadata"]["total_size"] == whole.quantized_bytes
    small = [name for name in listing(tiny) if name != "model.safetensors"]
    assert listing(sharded) == sorted([*small, *shards, "model.safetensors.index.json"])
    assert len({path.stat().st_mode for path in sharded.iterdir()}) == 1
    for name, tensor in load_file(tmp_path / "whole/model.safetensors").items():
        assert torch.equal(load_file(sharded / index["weight_map"][name])[name], tensor)


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize(
    ("name", "fault", "raised", "message"),
    [
        ("save_file", SafetensorError("No space left"), OptionError, "written .No space left"),
        ("os.fsync", OSError(errno.EDQUOT, "Over quota"), OptionError, "written .Over quota"),
        ("small_files", KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_nothing(
    tiny, tmp_path, monkeypatch, existing, name, fault, raised, message
):
    if existing:
        (tmp_path / "awq").mkdir()
    monkeypatch.setattr(folder, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(f"polyrail.export.folder.{name}", failing(fault))
    with pytest.raises(raised, match=message):
        quantize(tiny, tmp_path / "awq")
    assert listing(tmp_path) == ["awq"] * existing


def test_a_disk_that_is_too_small_is_refused_first(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    monkeypatch.setattr(job, "LayerwiseRunner", None)
    with pytest.raises(OptionError, match="will take"):
        quantize(tiny, tmp_path / "awq")
    assert listing(tmp_path) == []


def test_neither_is_lost_if_the_folder_fills_meanwhile(tiny, tmp_path):
    def write():
        with staged_folder(target, 0) as staged:
            staged.add([("ours", torch.ones(2))])
            staged.describe(tiny, {})
            target.mkdir()
            (target / "config.json").write_text("theirs")

    target = tmp_path / "awq"
    with pytest.raises(OptionError, match=r"finished checkpoint is in .*awq\.partial"):
        write()
    assert (target / "config.json").read_text() == "theirs"
    (kept,) = tmp_path.glob("awq.partial-*/model.safetensors")
    assert list(load_file(kept)) == ["ours"]


@pytest.mark.parametrize(
    ("layer", "value", "message"),
    [
        ("model.layers.1.mlp.down_proj", torch.nan, "Block 1 .* not finite"),
        ("model.layers.1.mlp.down_proj", 1e9, "float16"),
        ("lm_head", torch.nan, "head .* not finite"),
    ],
)
def test_weights_that_awq_cannot_hold_are_refused(tiny, tmp_path, layer, value, message):
    model = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    tensors[f"{layer}.weight"][3, 4] = value
    save_file(tensors, model / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        quantize(model, tmp_path / "awq")
    assert list(tmp_path.iterdir()) == [model]


def test_a_model_too_large_to_measure_is_still_written(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(job, "predict", failing(DeviceError("The weights take 9 GB.")))
    assert quantize(tiny, tmp_path / "awq").divergence is None
    assert "could not be measured. The weights take 9 GB." in caplog.text
    assert (tmp_path / "awq/config.json").exists()
