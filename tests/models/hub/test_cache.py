"""Starting from the cache, with the hub online, slow or offline."""

import logging
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from polyrail.models.loading.hub import fetch
from tests.models.hub.double import MODEL
from tests.models.hub.support import SHARDS, SMALL, complaint, contents, start


def test_a_cached_start_asks_once_and_prints_nothing(server, hub, capfd, monkeypatch):
    for handler in logging.getLogger("huggingface_hub").handlers:
        monkeypatch.setattr(handler, "stream", sys.stderr)
    folder = start(hub)
    capfd.readouterr()
    monkeypatch.setattr("huggingface_hub.utils._http._WARNED_TOPICS", set())
    server.listings, server.downloads = 0, []
    assert start(hub) == folder
    assert (server.listings, server.downloads) == (1, [])
    assert capfd.readouterr() == ("", "")


def test_an_update_is_fetched(server, hub):
    start(hub)
    server.push("1.safetensors", b"x" * 1000)
    assert contents(start(hub)) == SMALL | SHARDS | {"1.safetensors": b"x" * 1000}
    assert server.downloads.count("2.safetensors") == 1


def test_a_look_at_an_update_leaves_the_cached_model_usable(server, hub, monkeypatch):
    start(hub)
    server.push("README.md", b"Now with a badge.")
    fetch(MODEL, hub, weights=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert contents(start(hub)) == SMALL | SHARDS


def test_offline_makes_no_request(server, hub, monkeypatch):
    folder = start(hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert start(hub) == folder
    assert "Unset HF_HUB_OFFLINE" in complaint(hub, "acme/other")
    (folder / "2.safetensors").unlink()
    assert "Unset HF_HUB_OFFLINE" in complaint(hub)
    assert server.listings == 1


def test_a_silent_hub_delays_a_cached_start_briefly_and_once(server, hub, impatient):
    folder = start(hub)
    impatient(uncached=10, cached=0.5)
    server.silent, server.listings = True, 0
    began = time.monotonic()
    assert start(hub) == folder
    assert time.monotonic() - began < 5
    assert server.listings == 1


def test_a_slow_hub_is_awaited_when_the_cache_is_incomplete(server, hub, impatient):
    fetch(MODEL, hub, weights=False)
    impatient(uncached=10, cached=0.05)
    server.delay = 0.3
    assert contents(start(hub)) == SMALL | SHARDS


def test_the_cache_serves_when_the_hub_says_no(server, hub):
    folder = start(hub)
    server.listing_status = 401
    assert start(hub) == folder


def test_a_cache_is_shared_with_other_programs(server, tmp_path):
    def theirs(file, **options):
        cache = tmp_path / "cache"
        return Path(hf_hub_download(MODEL, file, cache_dir=cache, **options))

    some = ["config.json", "tokenizer.json", *SHARDS]
    folders = {theirs(file, endpoint=server.url).parent for file in some}
    server.listing_status = 503
    assert {start("huggingface")} == folders
    assert sorted(server.downloads) == sorted(some)

    server.listing_status = 200
    server.push("config.json", b"{}")
    start("huggingface")
    assert theirs("config.json", local_files_only=True).read_bytes() == b"{}"


def test_a_cache_that_the_first_release_filled_serves_offline(server, tmp_path, monkeypatch):
    root = tmp_path / "cache" / f"models--{MODEL.replace('/', '--')}"
    folder = root / "snapshots" / server.commit
    for path in (folder, root / "refs"):
        path.mkdir(parents=True)
    (root / "refs/main").write_text(server.commit)
    for name, content in (SMALL | SHARDS).items():
        (folder / name).write_bytes(content)
    assert start("huggingface") == folder
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert start("huggingface") == folder
    assert server.downloads == []
