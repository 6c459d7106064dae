"""Telling a local folder from a hub name, and refusing what is neither."""

import sys
from pathlib import Path

import pytest

from polyrail.errors import OptionError
from polyrail.models.loading.hub import fetch
from tests.models.hub.double import MODEL
from tests.models.hub.support import complaint, start


def test_a_folder_needs_no_hub_library(server, tmp_path, monkeypatch, hub):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    assert start(hub, "~/mine") == tmp_path / "mine"
    assert server.listings == 0


def test_a_folder_wins_over_a_hub_name(server, tmp_path, monkeypatch):
    (tmp_path / MODEL).mkdir(parents=True)
    (tmp_path / MODEL / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert start("huggingface").samefile(tmp_path / MODEL)
    assert server.listings == 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("", "name is empty"),
        ("  ", "name is empty"),
        ("./absent", "neither an existing folder nor a hub name"),
        ("/absent/model", "neither an existing folder nor a hub name"),
        ("~/absent", "neither an existing folder nor a hub name"),
        ("models/acme/tiny", "neither an existing folder nor a hub name"),
        ("C:\\models\\tiny", "neither an existing folder nor a hub name"),
        ("two\nlines\0", "neither an existing folder nor a hub name"),
        ("acme/two--dashes", "Check the spelling"),
        ("~nobody-at-all/tiny", "Cannot look at"),
        ("x" * 300, "File name too long"),
        ("outer/inner/config.json", "is a file, not a folder"),
        ("outer", "has no config.json. Did you mean outer/inner?"),
        ("empty", "empty has no config.json"),
        ("quantised", "one of these to its name: q4.gguf, q8.gguf"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_name_is_refused_without_asking(server, tmp_path, monkeypatch, model, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("outer/inner", "empty", "quantised"):
        Path(folder).mkdir(parents=True)
    Path("outer/inner/config.json").touch()
    Path("quantised/q4.gguf").touch()
    Path("quantised/q8.gguf").touch()
    assert cause in complaint("huggingface", model)
    assert server.listings == 0


def test_an_unknown_hub_is_refused(server):
    with pytest.raises(OptionError, match="Did you mean 'modelscope'"):
        fetch(MODEL, "modelscop", weights=False)


def test_modelscope_says_how_to_install_its_client(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    assert 'pip install ".[modelscope]"' in complaint("modelscope")
