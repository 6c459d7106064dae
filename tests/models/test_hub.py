"""Fetching models, with each hub's real client talking to a double on loopback."""

import errno
import json
import logging
import os
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from polyrail.errors import ModelError, OptionError
from polyrail.models.loading.hub import download, fetch, fetch_adapter
from tests.models.hub_double import MODEL, HubDouble

INDEX = "model.safetensors.index.json"
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"version": "1.0"}',
    "tokenizer_config.json": b'{"eos_token": "</s>"}',
    "chat_template.jinja": b"{{ messages }}",
}
SHARDS = {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"1" * 1000,
    "2.safetensors": b"2" * 3_000_000,
}
UNWANTED = {
    name: name.encode()
    for name in (
        "README.md",
        "modeling.py",
        "tokenization_tiny.py",
        "trainer_state.json",
        "pytorch_model.bin",
        "model_state.pdparams",
        "training_args.bin",
        "original/qwen.tiktoken",
        "consolidated.safetensors",
        "onnx/config.json",
        "original/model.safetensors",
    )
}


def loopback_only(host, port, *args, **kwargs):
    """A name service that knows no names, so that no mistake can reach a real hub."""
    if host != "127.0.0.1":
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (host, port))]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The double, with both clients pointed at it and at empty caches."""
    double = HubDouble(SMALL | SHARDS | UNWANTED)
    environment = {
        "HF_ENDPOINT": double.url,
        "HF_HOME": tmp_path / "home",
        "HF_HUB_CACHE": tmp_path / "cache",
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "MODELSCOPE_ENDPOINT": double.url,
        "MODELSCOPE_HOME": tmp_path / "home",
        "MODELSCOPE_CACHE": tmp_path / "cache",
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "no_proxy": "*",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN", "MODELSCOPE_API_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    # These were read on import.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # Between them, the clients would sleep for half a minute before they give up.
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=bool))
    monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_RETRY_TIMES", 1)
    monkeypatch.setattr("modelscope_hub._legacy_api.REPO_TREE_PAGE_MAX_ATTEMPTS", 1)
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield double
    double.stop()


@pytest.fixture(params=["huggingface", "modelscope"])
def hub(request, server):
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """A call that cuts the deadlines short. The test of a whole process keeps the real ones."""

    def shorten(uncached=0.3, cached=0.3):
        monkeypatch.setattr(download, "PATIENCE", uncached)
        monkeypatch.setattr(download, "PATIENCE_IF_CACHED", cached)

    return shorten


def start(hub, model=MODEL):
    """The two calls that the engine makes."""
    first = fetch(model, hub, weights=False)
    assert fetch(model, hub, weights=True) == first
    return first


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def complaint(hub, model=MODEL):
    with pytest.raises(ModelError) as caught:
        start(hub, model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_names_the_cures(message):
    for cure in ("HF_ENDPOINT", "--hub ", "local folder", "HF_HUB_OFFLINE", "cache"):
        assert cure in message


def run_python(code):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)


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
        ("quantised", "does not read its GGUF"),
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
    assert cause in complaint("huggingface", model)
    assert server.listings == 0


def test_an_unknown_hub_is_refused(server):
    with pytest.raises(OptionError, match="Did you mean 'modelscope'"):
        fetch(MODEL, "modelscop", weights=False)


def test_modelscope_says_how_to_install_its_client(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    assert 'pip install ".[modelscope]"' in complaint("modelscope")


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


def test_a_cached_start_asks_once_and_prints_nothing(server, hub, capfd, monkeypatch):
    for handler in logging.getLogger("huggingface_hub").handlers:
        monkeypatch.setattr(handler, "stream", sys.stderr)
    folder = start(hub)
    assert "Log in" not in capfd.readouterr().err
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


@pytest.mark.parametrize("fault", ["refused", "no such host", "silent", "down", "a web page"])
def test_an_unreachable_hub_names_the_cures(server, hub, impatient, monkeypatch, fault):
    impatient()
    url = "http://hub.invalid" if fault == "no such host" else server.url
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", url)
    if fault == "refused":
        server.stop()
    server.silent = fault == "silent"
    server.listing_status = 503 if fault == "down" else 200
    server.listing_body = b"<html>Sign in to this network.</html>"
    message = complaint(hub)
    assert f"Cannot reach {url}" in message
    assert_names_the_cures(message)


def test_a_failure_is_not_remembered(server, hub):
    fetch(MODEL, hub, weights=False)
    server.listing_status = 404
    complaint(hub)
    server.listing_status = 200
    assert contents(fetch(MODEL, hub, weights=True)) == SMALL | SHARDS


def test_a_whole_process_gives_up_on_a_silent_hub_in_time(server, monkeypatch):
    server.silent = True
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "100000")
    result = run_python(f"""
import sys, time
from polyrail.errors import ModelError
from polyrail.models.loading.hub import fetch
assert not {{"huggingface_hub", "modelscope_hub"}} & set(sys.modules)
print(time.time())
try:
    fetch({MODEL!r}, "huggingface", weights=False)
except ModelError as error:
    sys.exit(error)
""")
    # Timed from after the import of torch, which gets the other four of the fifteen seconds.
    assert time.time() - float(result.stdout) < 11
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "--hub modelscope" in line
    assert_names_the_cures(line)


def test_a_mirrors_password_is_not_printed(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url.replace("//", "//me:hunter2@"))
    server.listing_status = 500
    message = complaint("huggingface")
    assert server.url in message
    assert "hunter2" not in message


@pytest.mark.parametrize("status", [401, 403, 404])
def test_an_unknown_or_private_model(server, hub, status):
    server.listing_status = status
    message = complaint(hub)
    assert f"{MODEL!r} is not a folder" in message
    assert f"unknown, private or gated (HTTP {status})" in message


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_lists_its_files_but_withholds_them(server, hub, status):
    server.download_status = status
    message = complaint(hub)
    assert f"gated (HTTP {status})" in message
    assert "_TOKEN" in message


@pytest.mark.parametrize(
    ("absent", "cause"),
    [
        (["config.json"], "has no config.json"),
        (["2.safetensors"], "lacks 2.safetensors"),
        ([INDEX, "pytorch_model.bin", "model_state.pdparams"], "Download the index"),
    ],
)
def test_an_unusable_model_costs_no_large_download(server, hub, absent, cause):
    for name in absent:
        del server.files[name]
    assert cause in complaint(hub)
    assert set(server.downloads) <= {*SMALL, INDEX}


def test_a_download_that_dies_can_be_finished_later(server, hub, monkeypatch):
    server.breaks_off = "2.safetensors"
    message = complaint(hub)
    assert "download of 2.safetensors" in message
    assert "Run again" in message
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert "lacks all or part" in complaint(hub)
    server.breaks_off = None
    assert contents(start(hub)) == SMALL | SHARDS
    assert server.downloads.count("1.safetensors") == 1


def test_a_full_disk(server, hub):
    # A limit on file size makes the same write fail, and needs no privileges.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, before[1]))
    try:
        message = complaint(hub)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Cannot write 2.safetensors" in message
    assert f"({os.strerror(errno.EFBIG)}). Free some disk space" in message


def test_a_cache_that_cannot_be_written(server, hub, tmp_path):
    (tmp_path / "cache").write_text("A file is in the way.")
    assert "Make it a writable folder" in complaint(hub)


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
