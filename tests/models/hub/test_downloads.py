"""Which of a model's files are downloaded."""

import threading

import pytest

from polyrail.errors import ModelError
from polyrail.models.loading.hub import fetch, fetch_adapter
from tests.models.hub.double import MODEL
from tests.models.hub.support import SHARDS, SMALL, UNWANTED, contents, start


def test_only_what_is_needed_is_fetched(server, hub, capfd):
    assert contents(fetch(MODEL, hub, weights=False)) == SMALL
    assert contents(fetch(MODEL, hub, weights=True)) == SMALL | SHARDS
    assert sorted(server.downloads) == sorted(SMALL | SHARDS)
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "2.safetensors" in printed.err


def test_one_whole_file_wins_over_shards(server, hub):
    server.files["model.safetensors"] = b"whole"
    assert contents(fetch(MODEL, hub, weights=True)) == SMALL | {"model.safetensors": b"whole"}


@pytest.mark.parametrize(
    "weights",
    [
        {"pytorch_model.bin": b"whole"},
        {"pytorch_model.bin.index.json": b'{"weight_map": {"a": "1.bin"}}', "1.bin": b"1"},
        {"model_state.pdparams": b"whole"},
    ],
    ids=["bin", "bin shards", "pdparams"],
)
def test_other_formats_serve_when_there_are_no_safetensors(server, hub, monkeypatch, weights):
    server.files = SMALL | {"2.bin": b"stale", "model_state.pdparams": b"last choice"} | weights
    assert contents(start(hub)) == SMALL | weights
    assert sorted(server.downloads) == sorted(SMALL | weights)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert contents(start(hub)) == SMALL | weights


def test_older_tokenizer_files_and_paddles_config(server, hub, monkeypatch):
    names = ["qwen.tiktoken", "other.tiktoken", "tokenizer.model", "spm.model", "vocab.txt"]
    needed = dict.fromkeys([*names, "model_config.json"], b"{}")
    server.files = needed | UNWANTED
    folder = fetch(MODEL, hub, weights=False)
    assert contents(folder) == needed
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch(MODEL, hub, weights=False) == folder == fetch(str(folder), hub, weights=False)


def test_a_quantisers_own_config_and_weights_are_fetched(server, hub):
    own = {"quantize_config.json": b'{"bits": 4}', "gptq_model-4bit-128g.safetensors": b"codes"}
    server.files = SMALL | UNWANTED | own
    assert contents(fetch(MODEL, hub, weights=False)).keys() == {*SMALL, "quantize_config.json"}
    assert contents(fetch(MODEL, hub, weights=True)) == SMALL | own


def test_an_adapter_is_fetched_and_then_found_offline(server, hub, monkeypatch):
    with pytest.raises(ModelError, match="is not an adapter"):
        fetch_adapter(MODEL, hub)
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    server.files = files | UNWANTED
    for _ in ("online", "offline"):
        folder = fetch_adapter(MODEL, hub)
        assert {name: (folder / name).read_bytes() for name in files} == files
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert set(server.downloads) == files.keys()


def test_extra_chat_templates_are_fetched_even_for_a_cached_model(server, hub):
    template = {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    server.files |= template | {"additional_chat_templates/notes.md": b"?"}
    (start(hub) / next(iter(template))).unlink()
    assert contents(fetch(MODEL, hub, weights=False)) == SMALL | SHARDS | template


def test_shards_download_at_the_same_time(server, hub):
    both = threading.Barrier(2, timeout=10)
    server.before_download = lambda name: name.endswith(".safetensors") and both.wait()
    assert contents(start(hub)) == SMALL | SHARDS
    assert not both.broken
