"""A hub on loopback for each hub's real client to talk to, and the model files that it serves."""

import json
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from polyrail.errors import ModelError
from polyrail.models.loading.hub import open_model
from tests.models.hub.double import MODEL, HubDouble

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
