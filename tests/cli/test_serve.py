"""`polyrail serve` takes vLLM's and llama.cpp's command lines, and a config file."""

import json
import shlex
from itertools import chain, repeat
from pathlib import Path
from unittest import mock

import pytest
import yaml

from polyrail import DeviceError, Engine, EngineOptions
from polyrail.server.options import ServerOptions

VLLM = """NAME -tp 2 --max-model-len 8k --gpu-memory-utilization 0.9 --enforce-eager
--chat-template my.jinja --revision v1 --seed 3 --dtype half --trust-remote-code
--enable-auto-tool-choice --tool-call-parser hermes --served-model-name a b --max-num-seqs 8
--allowed-origins '["https://a.example", "http://[::1]:5"]' --no-enable-prefix-caching
--default-chat-template-kwargs '{"enable_thinking": false}'"""
ENGINE = EngineOptions(
    tp=2,
    max_model_len=8000,
    memory_utilization=0.9,
    graphs=False,
    chat_template="my.jinja",
    revision="v1",
    dtype="float16",
    max_batch_size=8,
    prefix_caching=False,
)
SERVER = {
    "seed": 3,
    "served_model_name": "a",
    "model_aliases": ["b"],
    "allowed_origins": ["https://a.example", "http://[::1]:5"],
    "chat_template_kwargs": {"enable_thinking": False},
}
CONFIG = """
model: NAME
tensor-parallel-size: 2
max_model_len: 8k
gpu-memory-utilization: 0.9
enforce-eager: true
chat-template: my.jinja
revision: v1
seed: 3
dtype: half
trust-remote-code: true
served-model-name: [a, b]
max-num-seqs: 8
allowed-origins: ["https://a.example", "http://[::1]:5"]
enable-prefix-caching: false
default-chat-template-kwargs: {enable_thinking: false}
api-key:
"""


@pytest.fixture
def serve(polyrail):
    """Returns what the server would be started with."""

    def started_with(line):
        with mock.patch("polyrail.server.run.run") as run:
            done = polyrail("serve", *shlex.split(line))
        assert done.status == 0, done.err
        (model,), options = run.call_args.args
        return model.source, model.engine, options

    return started_with


def test_vllms_command_line(serve):
    assert serve(VLLM) == ("NAME", ENGINE, ServerOptions(**SERVER))
    assert serve("--port 1 NAME --max-model-len 8K")[:2] == (
        "NAME",
        EngineOptions(max_model_len=8192),
    )
    assert serve("--model=NAME --max-model-len -1")[:2] == ("NAME", EngineOptions())


def test_llama_cpps_command_line_and_a_note_for_each_needless_flag(serve, caplog):
    model, engine, server = serve("-m NAME -c 4096 -np 4 -t 2 -ngl 99 --jinja -a mine")
    assert engine == EngineOptions(max_model_len=4096, max_batch_size=4, threads=2)
    assert (model, server.served_model_name) == ("NAME", "mine")
    assert [message.split()[0] for message in caplog.messages] == ["--n-gpu-layers", "--jinja"]


def test_a_config_file_says_the_same_and_the_command_line_overrules_it(serve, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, "utf-8-sig")
    assert serve(f"--config {path}") == ("NAME", ENGINE, ServerOptions(**SERVER))
    model, engine, _ = serve(f"OTHER --config {path} --tp 1 --graphs")
    assert (model, engine.tp, engine.graphs, engine.revision) == ("OTHER", 1, True, "v1")
    (path := tmp_path / "serve.json").write_text(json.dumps({"model": "NAME"} | SERVER))
    assert serve(f"--config {path}") == ("NAME", EngineOptions(), ServerOptions(**SERVER))


def test_the_deployment_examples_config_is_valid(serve, tmp_path):
    manifest = Path(__file__).parents[2] / "examples/deployment/kubernetes.yaml"
    config_map, *_ = yaml.safe_load_all(manifest.read_text())
    (path := tmp_path / "serve.yaml").write_text(config_map["data"]["serve.yaml"])
    assert serve(f"--config {path}")[2].log_format == "json"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prot: 1", "--port"),
        ("tp: 2\ntensor-parallel-size: 4", "sets tp twice"),
        ("- port", "must map settings"),
        ("port: [", "not valid JSON or YAML"),
        ("allowed-origins: https://a.example/", "with no path"),
        ("log-level: loud", "Unknown log_level"),
    ],
)
def test_a_bad_config_file_is_refused_in_one_line(polyrail, tmp_path, content, words):
    (path := tmp_path / "serve.yaml").write_text(content)
    assert words in polyrail("serve", "NAME", "--config", path).refusal


def test_memory_utilization_gives_the_cache_what_the_weights_leave(tiny):
    def cache_bytes(share):
        free = chain([100 * 2**20] * 2, repeat(80 * 2**20))  # Then the weights have taken 20 MiB.
        with (
            mock.patch("polyrail.devices.cpu.device.free_memory", side_effect=free),
            Engine(tiny, memory_utilization=share) as engine,
        ):
            return engine.info.kv_cache_bytes / 2**20

    assert cache_bytes(0.5) == pytest.approx(30, abs=0.1)
    assert cache_bytes(1) == pytest.approx(76, abs=0.1)
    with pytest.raises(DeviceError, match="before any KV cache"):
        cache_bytes(0.1)
