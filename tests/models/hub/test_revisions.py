"""Fetching a branch, tag or commit, and never mixing two of them."""

import json
from pathlib import Path

import pytest

from polyrail import Engine, SamplingParams
from polyrail.errors import OptionError
from polyrail.models.loading.hub import fetch_adapter, open_model
from tests.models.hub.double import MODEL, commit_of
from tests.models.hub.support import SHARDS, SMALL, complaint, contents, start
from tests.tiny import write_tiny
from tests.train.support import train, write_data


def test_a_push_between_config_and_weights_does_not_mix_versions(server):
    files = open_model(MODEL, "huggingface")
    server.branches["before"] = dict(server.files)
    server.push("1.safetensors", b"x" * 1000)
    files.fetch_weights()
    assert contents(files.folder) == SMALL | SHARDS


@pytest.mark.parametrize("revision", ["4.0bpw", "refs/pr/1", "a commit"])
def test_a_revision_is_cached_beside_the_default(server, hub, monkeypatch, revision):
    other = SMALL | {"config.json": b"{}", "model.safetensors": b"other"}
    revision = commit_of(other) if revision == "a commit" else revision
    server.branches[revision] = other
    for _ in ("online", "offline"):
        assert contents(start(hub)) == SMALL | SHARDS
        folder = start(hub, f"{MODEL}@{revision}")
        assert contents(folder) == other
        assert start(hub, MODEL, revision) == folder == start(hub, f"{MODEL}@{revision}", revision)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_an_unknown_revision_never_gets_the_default(server, hub, monkeypatch):
    start(hub)
    message = complaint(hub, f"{MODEL}@v9")
    assert f"'{MODEL}@v9'" in message
    assert "Check the name and the revision" in message
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Unset HF_HUB_OFFLINE" in complaint(hub, f"{MODEL}@v9")


def test_modelscopes_older_cache_is_not_taken_for_a_revision(server, tmp_path):
    older = tmp_path / "cache/models" / MODEL.replace(".", "___")
    older.mkdir(parents=True)
    (older / "config.json").write_text("{}")
    assert "cannot tell revisions apart" in complaint("modelscope", f"{MODEL}@v2")


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        (f"{MODEL}@v1", "v2", "names the revision 'v1', but the revision option is 'v2'"),
        ("mine", "v1", "'mine', which is a local folder"),
        ("mine@v1", None, "'mine', which is a local folder"),
        (f"{MODEL}@", None, "'' is not a valid revision"),
        (MODEL, "", "'' is not a valid revision"),
        (MODEL, "two words", "is not a valid revision"),
        (f"{MODEL}@a/../b", None, "is not a valid revision"),
        (MODEL, "/v1", "is not a valid revision"),
    ],
)
def test_a_bad_revision_is_refused_without_asking(
    server, tmp_path, monkeypatch, model, revision, cause
):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    Path("mine/config.json").touch()
    with pytest.raises(OptionError, match=cause):
        start("huggingface", model, revision)
    assert server.listings == 0


def test_a_folder_with_an_at_sign_stays_a_folder(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path(f"{MODEL}@v1")).mkdir(parents=True)
    for name in ("config.json", "adapter_config.json"):
        (folder / name).touch()
    assert start("huggingface", str(folder)) == folder == fetch_adapter(str(folder), "huggingface")
    assert server.listings == 0


def test_an_adapter_has_its_own_revision(server, hub):
    server.branches["lora"] = {"adapter_config.json": b"{}", "adapter_model.bin": b"weights"}
    assert contents(fetch_adapter(f"{MODEL}@lora", hub)) == server.branches["lora"]


def test_the_engine_takes_a_revision_for_its_model_and_another_for_its_draft(server, tmp_path):
    folder = write_tiny(tmp_path / "tiny", "llama")
    server.branches = {"big": contents(folder), "small": contents(folder) | {"README.md": b"?"}}

    def tokens(model, **options):
        with Engine(model, num_blocks=16, **options) as engine:
            (result,) = engine.generate([[3, 4, 5]], SamplingParams(temperature=0, max_tokens=4))
        return result.outputs[0].token_ids

    assert tokens(MODEL, revision="big", draft_model=f"{MODEL}@small") == tokens(folder)
    assert {ref.name for ref in tmp_path.glob("cache/*/refs/*")} == {"big", "small"}
    with pytest.raises(OptionError, match="revision must be a string"):
        Engine(MODEL, revision=1.5)


def test_an_adapter_trained_on_a_revision_records_it_as_peft_does(server, tmp_path):
    server.branches["v2"] = contents(write_tiny(tmp_path / "tiny", "llama"))
    data = write_data(tmp_path / "data.jsonl")
    train(f"{MODEL}@v2", data, tmp_path / "out", lora_rank=2, max_steps=1)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (MODEL, "v2")
