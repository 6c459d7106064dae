"""Unreachable hubs, refusals, rate limits and downloads that do not finish."""

import errno
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from polyrail.models.loading.hub import fetch
from tests.models.hub.double import MODEL
from tests.models.hub.support import INDEX, SHARDS, SMALL, complaint, contents, start


def assert_names_the_cures(message):
    for cure in ("HF_ENDPOINT", "--hub ", "local folder", "HF_HUB_OFFLINE", "cache"):
        assert cure in message


def run_python(code):
    root = Path(__file__).parents[3]
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)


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
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3]) as process:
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
