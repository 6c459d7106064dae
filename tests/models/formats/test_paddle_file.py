"""Reading pickles of numpy arrays as Paddle lays them out, and running none of them."""

import codecs
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch

from polyrail.models.checkpoints.checkpoint import Checkpoint
from tests.models.formats.support import POINTER, MakesFolder, assert_holds, complaint

PARAMS = "model_state.pdparams"
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=[2, 4], ids="protocol {}".format)
def save(request, tmp_path):
    def save(content):
        (tmp_path / PARAMS).write_bytes(pickle.dumps(content, protocol=request.param))
        return tmp_path / PARAMS

    return save


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_every_kind_of_array(save, tmp_path):
    arrays = {
        "weight": np.random.default_rng(0).normal(size=(30, 20)).astype(np.float32),
        "by_columns": np.asfortranarray(MATRIX),
        "half": MATRIX.astype(np.float16),
        "ids": np.arange(5),
        "mask": np.array([True, False]),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.float32),
    }
    others = {"StructuredToParameterName@@": {"weight": "linear_0.w_0"}, "rate": np.float32(0.1)}
    save(OrderedDict(arrays | others))
    checkpoint = Checkpoint(tmp_path)
    checkpoint.read("weight").zero_()
    assert_holds(checkpoint, {name: torch.tensor(array) for name, array in arrays.items()})
    assert checkpoint.dtype == torch.float32


@pytest.mark.parametrize(
    "value",
    [("linear_0.w_0", MATRIX), Calls(tuple, ("linear_0.w_0", MATRIX)), MATRIX.astype(">f4")],
    ids=["named", "named through a call", "big-endian"],
)
def test_other_spellings_of_an_array(save, tmp_path, value):
    save({"a": value})
    assert_holds(Checkpoint(tmp_path), {"a": torch.tensor(MATRIX)})


def test_uint16_is_bfloat16(save, tmp_path):
    save({"a": np.array([0x3F80, 0xC020], np.uint16)})
    checkpoint = Checkpoint(tmp_path)
    assert_holds(checkpoint, {"a": torch.tensor([1, -2.5], dtype=torch.bfloat16)})
    assert checkpoint.dtype == torch.bfloat16


def test_a_split_array_is_joined(save, tmp_path):
    pieces = {f"a@@.{i}": piece for i, piece in enumerate(np.split(MATRIX.ravel(), 12))}
    splits = {"UnpackBigParamInfor@@": {"a": {"OriginShape": (3, 4), "slices": list(pieces)}}}
    save(dict(sorted(pieces.items())) | splits)
    assert_holds(Checkpoint(tmp_path), {"a": torch.tensor(MATRIX)})
    del pieces["a@@.7"]
    path = save(pieces | splits)
    assert f"{path} is truncated or damaged ('a@@.7')" in complaint(Checkpoint, tmp_path)


def test_a_file_from_python_2_and_numpy_1(tmp_path):
    (tmp_path / PARAMS).write_bytes(
        b"\x80\x02}U\x01acnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R"
        b"(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x08\x00\x00\x80\x3f\x00\x00\x20\xc0tbs."
    )
    assert_holds(Checkpoint(tmp_path), {"a": torch.tensor([1, -2.5])})


def test_code_is_refused_by_name(save, tmp_path):
    path = save({"a": MATRIX, "b": MakesFolder(tmp_path / "ran")})
    assert f"{path} names 'os.makedirs'" in complaint(Checkpoint, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "shipped_with_the_model.py").write_text("Layer = dict")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / PARAMS).write_bytes(b"\x80\x02cshipped_with_the_model\nLayer\n)R.")
    assert "names 'shipped_with_the_model.Layer'" in complaint(Checkpoint, tmp_path)
    assert "shipped_with_the_model" not in sys.modules


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"a": np.array([{}, 1], object)}, "holds an array of Python objects"),
        ({"a": np.zeros(2, [("field", object)])}, "holds an array of the type 'V8'"),
        ({"a": np.array(["text"])}, "holds an array of the type 'U4'"),
        ({"a": Calls(codecs.encode, "text", "rot13")}, "names the codec 'rot13'"),
        ({"a": Calls(np.load, "other.npy")}, "names 'numpy.load'"),
        ({"model": {"a": MATRIX}}, "holds no named tensors"),
        ([MATRIX], "holds no named tensors"),
    ],
)
def test_something_other_than_weights(save, tmp_path, content, cause):
    assert f"{save(content)} {cause}" in complaint(Checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: POINTER, "is a Git LFS pointer"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html><p>Sign in", "is not a file that paddle.save writes"),
        (lambda data: data.replace(b"K\x03K\x04", b"K\x03K\x05"), "is truncated or damaged"),
    ],
    ids=["pointer", "empty", "web page", "wrong shape"],
)
def test_a_spoilt_file(save, tmp_path, spoil, cause):
    path = save({"a": MATRIX})
    path.write_bytes(spoil(path.read_bytes()))
    assert f"{path} {cause}" in complaint(Checkpoint, tmp_path)


def test_a_false_size(tmp_path):
    (tmp_path / PARAMS).write_bytes(b"\x80\x04" + pickle.BINBYTES8 + (2**62).to_bytes(8, "little"))
    assert "states a false size" in complaint(Checkpoint, tmp_path)


def test_a_file_cut_anywhere(save, tmp_path):
    path = save({"a": MATRIX})
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        assert f"{path} is truncated" in complaint(Checkpoint, tmp_path), size
