"""Fetching models, with each hub's real client talking to a double on loopback."""

import errno
import json
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from polyrail import Engine, SamplingParams
from polyrail.errors import ModelError, OptionError
from polyrail.models.loading.hub import background, fetch, fetch_adapter, open_model
from tests.models.hub_double import MODEL, HubDouble, commit_of
from tests.tiny import write_tiny
from tests.train.support import train, write_data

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
    double.waits = []
    clock = SimpleNamespace(**vars(time) | {"sleep": double.waits.append})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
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
        monkeypatch.setattr(background, "TIMEOUT", uncached)
        monkeypatch.setattr(background, "TIMEOUT_IF_CACHED", cached)

    return shorten


def start(hub, model=MODEL, revision=None):
    """The two calls that the engine makes."""
    files = open_model(model, hub, revision)
    files.fetch_weights()
    return files.folder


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


def test_a_mirrors_password_is_not_printed(server, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    monkeypatch.setenv("HF_ENDPOINT", server.url.replace("//", "//me:hunter2@"))
    server.listing_status = 500
    message = complaint("huggingface")
    assert server.url in message
    assert server.url in caplog.text
    assert "hunter2" not in message + caplog.text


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


def test_ctrl_c_does_not_wait_for_a_download(server):
    began = threading.Event()

    def stall(name):
        if name == "2.safetensors":
            began.set()
            server.stopping.wait()

    server.before_download = stall
    code = f"""
import signal
from polyrail.models.loading.hub import fetch
signal.signal(signal.SIGINT, signal.default_int_handler)
fetch({MODEL!r}, "huggingface", weights=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as process:
        try:
            assert began.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()


def test_a_rate_limit_is_waited_out(server):
    server.rate_limited = 2
    assert contents(start("huggingface")) == SMALL | SHARDS
    assert min(server.waits) >= 7


def test_a_lasting_rate_limit_advises_logging_in(server):
    server.rate_limited = 100
    assert "(HTTP 429)" in (message := complaint("huggingface"))
    assert "HF_TOKEN" in message


def test_a_cached_model_does_not_wait_out_a_rate_limit(server):
    folder = start("huggingface")
    server.rate_limited = 100
    assert start("huggingface") == folder
    assert server.waits == []


def test_a_push_between_config_and_weights_does_not_mix_versions(server):
    files = open_model(MODEL, "huggingface")
    server.branches["before"] = dict(server.files)
    server.push("1.safetensors", b"x" * 1000)
    files.fetch_weights()
    assert contents(files.folder) == SMALL | SHARDS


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
